"""hf:// sources: on the real Hub, and on a double for what needs a token, a dataset or a branch that moves."""

import hashlib
import http.server
import json
import re
import shutil
from pathlib import Path

import pytest

from tests.moves import local, move
from tests.proxy import serving
from trainflow.errors import TrainflowError
from trainflow.runs.steps.stage import Stager
from trainflow.transport.credentials import Connection

MODEL = "hf://sentence-transformers/all-MiniLM-L6-v2"
FIRST, SECOND = "1" * 40, "2" * 40


def stage(lab, source, **keys):
    return Stager(lab.resolve(command="true", data={"d": {"source": source, **keys}}), lab.credentials).data({})["d"]


def names(staged):
    return sorted(str(path.relative_to(staged.path)) for path in Path(staged.path).rglob("*") if path.is_file())


@pytest.mark.services
def test_a_real_model_is_staged_at_a_commit_in_whole_or_in_part(lab):
    some = stage(lab, MODEL, include=["config.json"])

    assert re.fullmatch("[0-9a-f]{40}", some.commit)
    assert (some.origin, names(some)) == (f"{MODEL}@{some.commit}", ["1_Pooling/config.json", "config.json"])
    assert names(stage(lab, f"{MODEL}@main/1_Pooling")) == ["config.json"]
    one = stage(lab, f"{some.origin}/config.json")
    assert json.loads(Path(one.path).read_text())["hidden_size"] == 384
    assert stage(lab, f"{MODEL}/tokenizer_c*.json").origin == f"{some.origin}/tokenizer_c*.json"
    assert stage(lab, MODEL, include=["config.json"]).bytes_sent == 0


@pytest.mark.services
@pytest.mark.soak
def test_a_node_fetches_real_weights_itself(lab):
    lab.cluster({"type": "local", "root": str(lab.folder / "root"), "transfer": "direct"})

    weights = stage(lab, f"{MODEL}/model.safetensors")

    assert weights.bytes == Path(weights.path).stat().st_size > 80 << 20


class HubDouble(http.server.BaseHTTPRequestHandler):
    """One private dataset. Like the Hub, it redirects to a signed link on another host for the large file."""

    def answer(self):
        server, (path, _, query) = self.server, self.path.partition("?")
        server.seen.append((path, "Authorization" in self.headers))
        commit = next(iter(re.findall(r"\d{40}", path)), server.head)
        content = {"README.md": b"notes", "rows.parquet": f"rows of {commit}".encode()}
        sha256 = hashlib.sha256(content["rows.parquet"]).hexdigest()
        if query == "signed":
            return self.send(200, content["rows.parquet"] if not server.lies else b"x" * 48)
        if self.headers.get("Authorization") != "Bearer test-token":
            return self.send(401, b"{}")
        if "/tree/" in path:
            files = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in content.items()
            ]
            files[1]["lfs"] = {"oid": sha256, "size": 48, "pointerSize": 130}
            return self.send(200, json.dumps(files).encode())
        if path.startswith("/api/datasets/team/rows"):
            return self.send(200, json.dumps({"id": "team/rows", "sha": commit}).encode())
        if path.endswith("rows.parquet"):
            return self.send(302, b"", Location=f"{server.storage}/{commit}?signed")
        return self.send(200, content["README.md"]) if path.endswith("README.md") else self.send(404, b"{}")

    do_GET = do_HEAD = answer

    def send(self, status, body, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)


@pytest.fixture(params=["worker", "direct"])
def hub(request, lab):
    lab.cluster({"type": "local", "root": str(lab.folder / "root"), "transfer": request.param})
    with serving(HubDouble) as hub:
        hub.storage, hub.head, hub.seen, hub.lies = f"http://localhost:{hub.server_port}", FIRST, [], False
        lab.credentials.connections["hub"] = Connection("hub", password="test-token", extra={"endpoint": hub.url})
        yield hub


def test_a_relaunch_gets_the_commit_that_the_run_began_with_and_the_token_stays_here(lab, hub):
    command = "cat {{ data.d }}/rows.parquet; echo; [ $TRAINFLOW_ATTEMPT = 2 ] || kill -9 $$"
    data = {"d": {"source": "hf://datasets/team/rows", "connection": "hub"}}
    run = lab.run = lab.stage(command=command, data=data, recovery={"in_place": False})
    hub.head = SECOND
    for folder in ("trees", "contents"):  # A purge.
        shutil.rmtree(lab.folder / "root" / folder)

    record = lab.drive(run)

    assert (record.data["d"].commit, lab.output(rank=0)) == (FIRST, f"rows of {FIRST}\n" * 2)
    assert [has_token for path, has_token in hub.seen if path == f"/{FIRST}"] == [False, False]
    assert stage(lab, **data["d"]).commit == SECOND


def test_another_cluster_gets_the_commit_that_the_run_began_with(lab, hub):
    local(lab, "new")
    data = {"d": {"source": "hf://datasets/team/rows", "connection": "hub"}}
    run = lab.run = lab.stage(cluster=["target", "new"], command="cat {{ data.d }}/rows.parquet; echo", data=data)
    hub.head = SECOND

    move(lab, run, "new")

    assert (lab.drive(run).cluster, lab.output(rank=0)) == ("new", f"rows of {FIRST}\n")


def test_a_file_that_differs_from_the_hubs_hash_is_refused(lab, hub):
    hub.lies = True
    with pytest.raises(TrainflowError, match=r"rows\.parquet is damaged"):
        stage(lab, "hf://datasets/team/rows", connection="hub")


@pytest.mark.parametrize("hub", ["worker"], indirect=True)
@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("hf://team/rows", "answered 404; check the name; a dataset's starts with hf://datasets/"),
        ("hf://datasets/team/rows/absent", "does not exist at commit 1111"),
        ("hf://rows", "write hf://OWNER/NAME"),
    ],
)
def test_a_wrong_address_names_the_cure(lab, hub, source, error):
    with pytest.raises(TrainflowError, match=rf"model.yaml:\d+: data.d: .*{error}"):
        stage(lab, source, connection="hub")
