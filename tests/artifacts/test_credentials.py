"""Credentials reach the server that they are for, and are stored nowhere."""

import http.server
import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import parse_qs

import pytest

from tests.proxy import serving
from trainflow.artifacts.objects import filesystem
from trainflow.errors import ConfigError, TrainflowError
from trainflow.runs.state.run import Run
from trainflow.runs.steps import stage, train
from trainflow.runs.steps.prepare import open_run
from trainflow.spec.hiding import FOR_LAUNCHING, FOR_STAGING, HIDDEN, hide
from trainflow.transport.credentials import Connection


def web(seen, redirects=None):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.path, self.headers))
            target = (redirects or {}).get(self.path)
            self.send_response(302 if target else 200)
            self.send_header("Location", target)
            self.end_headers()
            self.wfile.write(b"alpha")

    return serving(Handler)


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ("https://TOKEN@example.org/r.git", "https://*@example.org/r.git"),
        ("pip install git+https://oauth2:TOKEN@example.org/r.git@v1", "pip install git+https://*@example.org/r.git@v1"),
        ("sftp://me:p@ss@example.org/x", "sftp://*@example.org/x"),
        ("s3://KEY:SE/CR+ET@bucket/x", "s3://*@bucket/x"),
        ("https://example.org/x?X-Amz-Date=1&X-Amz-Signature=abc", "https://example.org/x?*"),
        ("wget 'https://example.org/x?sv=1&sig=abc' -O x", "wget 'https://example.org/x?*' -O x"),
        ("s3://KEY:/SECRET@bucket/x", "s3://*@bucket/x"),
        ("s3://KEY:12/SECRET@bucket/x", "s3://*@bucket/x"),
        ("https://a.example/x,https://me:pw@b.example/y", "https://a.example/x,https://*@b.example/y"),
        ("https://example.org/x?tokenizer=bpe&author=me&design=2", None),
        ("https://example.org/x?token=$HF_TOKEN", None),
        ("https://example.org:8443/@scope/x?download=true", None),
        ("ssh://git@example.org/r.git", None),
        ("abfs://container@account.example.org/x", None),
        ("https://me:${TOKEN}@example.org/r.git", None),
        ("https://{{ params.user }}@example.org", None),
    ],
)
def test_only_the_credential_of_an_address_is_hidden(text, stored):
    assert hide(text) == (stored.replace("*", HIDDEN) if stored else text)


@pytest.mark.parametrize(
    "keys",
    [
        {"data": {"d": "sftp://me:hunter2@example.org/x"}},
        {"data": {"d": "s3://KEY:hunter2/x@bucket/x"}},
        {"store": "s3://KEY:hunter2@bucket/x"},
    ],
)
def test_a_password_in_a_source_or_the_store_is_refused_without_being_shown(lab, keys):
    with pytest.raises(ConfigError, match="the address holds a password") as caught:
        lab.resolve(command="true", **keys)

    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "keys",
    [
        {"params": {"p": "https://hunter2@example.org"}},
        {"params": {"p": "hunter2"}, "data": {"d": "https://example.org/x?v=1&sig={{ params.p }}"}},
        {"params": {"p": "hunter2"}, "command": "curl https://{{ params.p }}@example.org"},
        {
            "kubernetes": {
                "pod_template": {"containers": [{"env": [{"name": "P", "value": "http://me:hunter2@proxy"}]}]}
            }
        },
    ],
)
def test_a_credential_is_hidden_wherever_it_is_written_and_comes_back(lab, keys):
    config = lab.resolve(**{"command": "true", **keys})

    run = open_run(config, lab.credentials, {})

    assert "hunter2" not in next(lab.store.rglob("run.json")).read_text()
    if "command" in keys or "data" in keys or "kubernetes" in keys:
        assert run.with_credentials(run.config, (*FOR_STAGING, *FOR_LAUNCHING)) == config


def test_editing_a_file_that_holds_a_credential_does_not_end_its_run(lab):
    run = lab.stage(command="echo https://hunter2@example.org --lr 1 | tr h H")
    run.read_again, owner = lambda: lab.resolve(), train.take_over(run, 0)

    lab.write("configs/models/model.yaml", "command: [")
    assert train.advance(run, owner).submit_at
    assert "its file cannot be read" in run.read().waiting.reason
    lab.model(command="echo https://hunter2@example.org --lr 2")

    assert (lab.drive(run).error, lab.output(run, rank=0)) == (None, "Https://Hunter2@example.org --lr 1\n")


@pytest.mark.long
def test_tokens_and_signatures_are_used_and_not_stored(airflow_lab):
    lab, seen = airflow_lab, []
    with web(seen) as server:
        address = server.url.replace("//", "//{{ params.token }}@")
        lab.model(
            params={"token": "none", "url": "https://example.org"},
            data={"a": f"{address}/a", "b": "{{ params.url }}"},
            env={"TRACKING": "https://me:hunter4@example.org"},
            command='echo "$TRACKING" | md5sum; [ $TRAINFLOW_ATTEMPT = 2 ] || kill -9 $$; [[ $TRACKING = *ter4@* ]]',
        )
        done = lab.cli("run", "model", "-p", "token=hunter2", "-p", f"url={server.url}/b?sig=hunter3", "--json")

    assert json.loads(done.stdout)["state"] == "succeeded"
    assert {(path, headers["Authorization"]) for path, headers in seen} == {
        ("/a", "Basic aHVudGVyMjo="),
        ("/b?sig=hunter3", None),
    }
    assert [path for path in lab.store.rglob("*") if path.is_file() and b"hunter" in path.read_bytes()] == []
    assert "hunter" not in done.stdout + done.stderr


def test_a_renewed_token_is_taken_and_another_address_is_not(lab):
    with web(seen := []) as server:
        run = Run.at(lab.stage(command="true", data={"d": f"{server.url}/a?token=old"}).reference, lab.credentials)
        run.read_again = lambda: lab.resolve(command="true", data={"d": f"{server.url}/a?token=new"})
        stage.stage_data(run)
        run.read_again = lambda: lab.resolve(command="true", data={"d": f"{server.url}/b?token=new"})

        with pytest.raises(TrainflowError, match="has changed since the run began"):
            stage.stage_data(run)

    assert seen[-1][0] == "/a?token=new"


def test_an_error_of_git_does_not_show_the_token(lab):
    with (
        serving(http.server.BaseHTTPRequestHandler) as server,
        pytest.raises(TrainflowError, match="cannot fetch") as caught,
    ):
        lab.stage(command="true", code={"git": server.url.replace("//", "//hunter2@")})

    assert "hunter2" not in str(caught.value) + next(lab.store.rglob("run.json")).read_text()


def test_a_connections_headers_and_login_do_not_follow_a_redirect_to_another_origin(lab):
    lab.credentials.connections["web"] = Connection("web", login="me", password="pw", extra={"X-Api-Key": "key"})
    with web(seen := []) as other, web(seen, {"/a": "/b", "/b": f"{other.url}/c"}) as first:
        run = lab.stage(command="true", data={"d": {"source": f"{first.url}/a", "connection": "web"}})

    sent = {(path, headers["X-Api-Key"], bool(headers["Authorization"])) for path, headers in seen}
    assert sent == {("/a", "key", True), ("/b", "key", True), ("/c", None, False)}
    assert Path(run.read().data["d"].path).read_text() == "alpha"


@pytest.mark.soak
def test_an_aws_connections_profile_and_service_config_apply(s3, tmp_path, monkeypatch):
    s3.files.pipe(path := f"{s3.bucket()}/a", b"alpha")
    keys = f"aws_access_key_id={s3.connection.login}\naws_secret_access_key={s3.connection.password}"
    (tmp_path / "keys").write_text(f"[default]\naws_access_key_id=wrong\naws_secret_access_key=wrong\n[team]\n{keys}")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    services = {"s3": {"endpoint_url": s3.connection.extra["endpoint_url"]}}
    extra = {"profile_name": "team", "endpoint_url": "http://127.0.0.1:1", "service_config": services}

    assert filesystem(path, Connection(extra=extra)).cat(path) == b"alpha"


def test_an_aws_connections_role_is_assumed_and_renewed(s3):
    s3.files.pipe(path := f"{s3.bucket()}/a", b"alpha")
    asked = []

    class StsDouble(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            asked.append(
                (*form["RoleArn"], *form["ExternalId"], "Credential=own-key/" in self.headers["Authorization"])
            )
            expires = datetime.now(UTC) + timedelta(minutes=5 if len(asked) == 1 else 60)
            keys = f"<AccessKeyId>{s3.connection.login}</AccessKeyId><SessionToken></SessionToken>"
            keys += f"<SecretAccessKey>{s3.connection.password}</SecretAccessKey><Expiration>{expires}</Expiration>"
            self.send_response(200)
            self.end_headers()
            result = f"<AssumeRoleResult><Credentials>{keys}</Credentials></AssumeRoleResult>"
            self.wfile.write(f"<AssumeRoleResponse>{result}</AssumeRoleResponse>".encode())

    role = "arn:aws:iam::123456789012:role/training"
    with serving(StsDouble) as sts:
        extra = {
            **s3.connection.extra,
            "role_arn": role,
            "assume_role_kwargs": {"ExternalId": "team"},
            "service_config": {"sts": {"endpoint_url": sts.url}},
        }
        files = filesystem(path, replace(s3.connection, login="own-key", password="own-secret", extra=extra))
        assert [files.cat_file(path) for _ in range(4)] == [b"alpha"] * 4

    assert asked == [(role, "team", True)] * 2
