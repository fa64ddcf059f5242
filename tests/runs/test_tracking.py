"""What needs no tracker. tests/frameworks/test_trackers.py has a real MLflow server."""

import http.server
import json
from pathlib import Path

import pytest

from tests.proxy import serving
from tests.servers import free_port
from trainflow.errors import TrainflowError
from trainflow.runs.state.parts import Tracked
from trainflow.runs.tracking.mlflow_api import Server
from trainflow.spec.keys.tracking import Mlflow
from trainflow.transport.credentials import Connection


@pytest.mark.parametrize(
    ("connection", "url"),
    [
        (Connection(host="mlflow", port=5000, kind="http"), "http://mlflow:5000"),
        (Connection(host="mlflow", schema="team/a", kind="https"), "https://mlflow/team/a"),
        (Connection(host="mlflow", schema="https", kind="http"), "https://mlflow"),
        (Connection(host="https://mlflow/team/", port=8443, kind="generic"), "https://mlflow:8443/team"),
    ],
)
def test_the_servers_address_is_read_from_each_way_to_write_a_connection(lab, connection, url):
    lab.credentials.connections["mlflow"] = connection
    assert Server.of(Mlflow(connection="mlflow"), lab.credentials).url == url


@pytest.mark.parametrize(("status", "body"), [(503, b'"Unavailable"'), (200, b"<html>"), (200, b"[]"), (200, b"null")])
def test_a_gateway_that_answers_in_mlflows_place_only_gives_a_warning_without_the_password(lab, status, body):
    class Gateway(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

    with serving(Gateway) as gateway:
        lab.credentials.connections["mlflow"] = Connection("mlflow", gateway.url.replace("//", "//me:s3cret@"))
        record = lab.train(command="true", tracking={"mlflow": "mlflow"})

    assert (record.state, len(record.warnings)) == ("succeeded", 1)
    assert "s3cret" not in record.model_dump_json()


def test_a_connection_that_is_not_defined_fails_before_the_queue(lab):
    with pytest.raises(TrainflowError, match=r"model\.yaml:3: tracking: there is no Airflow connection 'mlflow'"):
        lab.stage(command="true", tracking={"mlflow": "mlflow"})


def test_trackers_that_are_down_only_warn_and_the_program_is_kept_from_them_and_no_password_is_stored(lab):
    port = free_port()
    lab.credentials.connections["mlflow"] = Connection("mlflow", "127.0.0.1", port, "me", "s3cret")
    show = (
        "echo ${MLFLOW_TRACKING_URI-none} ${MLFLOW_RUN_ID-none} $MLFLOW_TRACKING_PASSWORD $WANDB_{MODE,RUN_ID,PROJECT}"
    )
    env = {"WANDB_BASE_URL": f"http://127.0.0.1:{port}", "WANDB_PROJECT": "mine"}
    run = lab.run = lab.stage(command=show, env=env, tracking={"mlflow": "mlflow", "wandb": "bert"})
    run.set(mlflow=Tracked(run_id="0abc", experiment_id="1", url=f"http://127.0.0.1:{port}/#/runs/0abc"))

    record = lab.drive(run)

    assert (record.state, lab.output(rank=0)) == ("succeeded", f"none none *** offline {run.id} mine\n")
    assert [warning.partition(" (")[0] for warning in record.warnings] == [
        f"MLflow: http://127.0.0.1:{port} does not answer"
    ]
    launch = Path(run.workspace().folder.attempt(1).launch).read_text()
    assert json.loads(launch)["env"]["MLFLOW_RUN_ID"] == "0abc"
    assert "s3cret" not in launch + record.model_dump_json()
