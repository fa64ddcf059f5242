"""A real MLflow server and client, and Weights & Biases' real client. Its server cannot run here."""

import contextlib
import json
import os
from pathlib import Path

import httpx
import pytest

from tests.beds import FRAMEWORKS, eventually, output_of
from tests.proxy import faulty_proxy
from tests.runs.programs import saving
from tests.servers import free_port, running
from trainflow.runs.attempts import meanwhile
from trainflow.runs.steps import collect, promote
from trainflow.transport.credentials import Connection

pytestmark = [pytest.mark.frameworks, pytest.mark.xdist_group("mlflow")]
QUIET = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "WANDB_ERROR_REPORTING": "false"}
USING_MLFLOW = """
import mlflow
with mlflow.start_run():
    mlflow.log_params({"rate": "the program's own", "resumed": bool(resume_from)})
    for step in (2 * attempt - 1, 2 * attempt):
        mlflow.log_metric("own", step, step=step)
        print("step", step, "loss", 10 - step, "own", step)
        save("step-%d.pt" % step, str(step))
    if attempt == 1:
        raise ValueError("the batch is empty")
"""
METRICS = {
    "loss": {"pattern": r"step (?P<step>\d+) loss (\S+)", "goal": "min"},
    "own": {"pattern": r"step (?P<step>\d+) .* own (\S+)"},
}


class Mlflow:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def get(self, path, **query):
        return httpx.get(f"{self.url}/api/2.0/mlflow/{path}", params=query, timeout=30).raise_for_status().json()

    def is_up(self):
        with contextlib.suppress(httpx.HTTPError):
            return httpx.get(f"{self.url}/health").is_success
        return False

    def runs(self, experiment):
        found = self.get("experiments/get-by-name", experiment_name=experiment)["experiment"]["experiment_id"]
        return httpx.post(f"{self.url}/api/2.0/mlflow/runs/search", json={"experiment_ids": [found]}).json()["runs"]

    def curve(self, run_id, name):
        points = self.get("metrics/get-history", run_id=run_id, metric_key=name).get("metrics", ())
        return sorted((point["step"], point["value"]) for point in points)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, server = tmp_path_factory.mktemp("mlflow"), Mlflow(free_port())
    argv = [FRAMEWORKS / "mlflow", "server", "--host=127.0.0.1", f"--port={server.port}", "--workers=1"]
    argv += ["--allowed-hosts=127.0.0.1:*", "--backend-store-uri=sqlite:///mlflow.db"]
    env = os.environ | QUIET | {"PATH": f"{FRAMEWORKS}:/usr/bin:/bin", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with running(argv, folder / "log", cwd=folder, env=env):
        eventually(server.is_up, 240, "MLflow")
        yield server


def keys(tracking, program=USING_MLFLOW, **more):
    command = f"{FRAMEWORKS}/python train.py"
    usual = {"command": command, "checkpoints": "auto", "metrics": METRICS, "env": QUIET, "promote": "loss"}
    return {"program": saving(then=program), "tracking": tracking, **usual, **more}


def pairs(run, kind):
    return {each["key"]: each["value"] for each in run["data"][kind]}


def test_all_attempts_share_one_run_which_gets_params_metrics_and_lineage_and_a_promotion_is_registered(
    airflow_lab, server
):
    lab = airflow_lab
    lab.write("corpus.txt", "text")
    evaluate = {"command": "echo f1 0.5", "metrics": {"f1": r"f1 (\S+)"}}
    params = {"rate": 2e-5, "trainer": {"steps": 4}}
    tracking = {"mlflow": {"connection": "mlflow", "experiment": "bert"}}
    lab.model(**keys(tracking, params=params, data={"corpus": "../../corpus.txt"}, evaluate=evaluate))

    record = json.loads(lab.cli("run", "model", "--json", AIRFLOW_CONN_MLFLOW=server.url).stdout)

    (run,) = server.runs("bert")
    run_id, tags = run["info"]["run_id"], pairs(run, "tags")
    assert (len(record["attempts"]), record["warnings"], record["mlflow"]["run_id"]) == (2, [], run_id)
    assert run["info"]["status"] == "FINISHED"
    assert pairs(run, "params") == {"rate": "the program's own", "resumed": "False", "trainer.steps": "4"}
    assert server.curve(run_id, "loss") == [(1, 9), (2, 8), (3, 7), (4, 6)]
    assert (server.curve(run_id, "own"), server.curve(run_id, "f1")) == ([(n, n) for n in (1, 2, 3, 4)], [(0, 0.5)])
    assert (tags["trainflow.code_sha256"], tags["trainflow.attempts"]) == (record["code"]["sha256"], "2")
    assert [each["dataset"]["digest"] for each in run["inputs"]["dataset_inputs"]] == [
        record["data"]["corpus"]["sha256"][:32]
    ]
    fetch = "import mlflow; print(mlflow.artifacts.download_artifacts('models:/model@best', dst_path='got'))"
    output_of(FRAMEWORKS / "python", "-c", fetch, env=os.environ | QUIET | {"MLFLOW_TRACKING_URI": server.url})
    assert next(Path("got").rglob("step-4.pt")).read_bytes() == Path(record["result"]["path"]).read_bytes()


def test_a_rollback_moves_the_alias_and_registers_nothing_again(lab, server):
    lab.credentials.connections["mlflow"] = Connection("mlflow", server.url)
    old, new = (
        lab.run.sibling(each.run_id) for _ in range(2) if (each := lab.train("back", **keys({"mlflow": "mlflow"})))
    )
    for run in (old, new, old):
        promote.promote_by_hand(run, "someone", "")
        assert (
            server.get("registered-models/alias", name="back", alias="best")["model_version"]["version"]
            == run.read().mlflow.version
        )
    assert [run.read().mlflow.version for run in (old, new)] == ["1", "2"]


def test_a_server_that_is_down_fails_nothing_and_is_caught_up_later(lab, server):
    port = free_port()
    lab.credentials.connections["mlflow"] = Connection("mlflow", "127.0.0.1", port, password="a-token")
    record = lab.train("late", **keys({"mlflow": "mlflow"}))
    assert promote.promote(lab.run) is None
    (warning,) = lab.run.read().warnings
    assert (record.state, f"trainflow collect {record.run_id}" in warning) == ("succeeded", True)

    lab.credentials.connections["mlflow"] = Connection("mlflow", server.url)
    for _ in range(2):
        record = collect.collect(lab.run)

    (run,) = server.runs("late")
    assert (record.warnings, len(server.curve(run["info"]["run_id"], "loss"))) == ([], 4)
    versions = server.get("model-versions/search", filter="name='late'")["model_versions"]
    assert [each["version"] for each in versions] == [record.mlflow.version] == ["1"]


def test_a_server_that_goes_away_during_training_fails_nothing(lab, server, tmp_path):
    program = f"""
        import mlflow
        with mlflow.start_run():
            print("step 1 loss 9 own 1")
            while not os.path.exists("{tmp_path}/gone"):
                time.sleep(0.1)
            mlflow.log_metric("own", 1)
    """
    env = QUIET | {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}  # It would try for minutes.
    with faulty_proxy(server.port) as proxy:
        run, result = lab.start(
            "cut", **keys({"mlflow": {"url": proxy.url}}, program, env=env, checkpoints=None, promote=None)
        )
        lab.await_output("loss 9")
        meanwhile.collect(run, eventually(lambda: run.read().live_job and run.read().unfinished))
        assert server.curve(run.read().mlflow.run_id, "loss") == [(1, 9)]
        with proxy.outage():
            (tmp_path / "gone").touch()
            record = result.result(200)

    assert (record.state, "MLflow did not answer" in record.attempts[0].message) == ("succeeded", True), lab.output()
    assert "MLflow does not answer on this node" in lab.output()


def test_a_result_in_a_bucket_is_registered_by_its_address_and_a_run_that_is_not_promoted_is_not(lab, server, s3):
    lab.credentials.connections["s3"] = s3.connection
    tracking, store = {"mlflow": {"url": server.url, "register_as": "kept"}}, {"url": s3.bucket(), "connection": "s3"}
    results = []
    for loss in (5, 6):
        program = f"save('step-1.pt', ''); print('step 1 loss {loss} own nan')"
        results.append(lab.train("bucket", **keys(tracking, program, store=store)).result.path)
        promote.promote(lab.run)

    versions = server.get("model-versions/search", filter="name='kept'")["model_versions"]
    assert ([each["source"] for each in versions], lab.run.read().warnings) == (results[:1], [])


def test_wandb_resumes_one_run_and_goes_offline_when_its_server_does_not_answer(lab):
    program = """
        import wandb
        run = wandb.init()
        print("wandb", run.id, run.project, run.offline, os.environ["WANDB_RESUME"])
        run.finish()
        attempt == 1 and os.kill(os.getpid(), 9)
    """
    env = QUIET | {"WANDB_BASE_URL": f"http://127.0.0.1:{free_port()}"}
    record = lab.train(**keys({"wandb": {"project": "bert"}}, program, env=env, checkpoints=None, promote=None))

    assert lab.output().count(f"wandb {record.run_id} bert True allow") == 2, lab.output()
