"""Airflow as a larger site runs it: workers on machines of their own, the store on S3, and configs in a git bundle."""

import json
import re
import shutil

import pytest

from tests.airflow.deployment import deployed
from tests.beds import REPOSITORY, eventually, output_of

PROGRAM = """
    import os, pathlib, sys
    print("loss", text := pathlib.Path(sys.argv[1]).read_text())
    pathlib.Path(os.environ["TRAINFLOW_OUTPUT_DIR"], "step-1").write_text(text)
"""


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_run_on_two_workers_that_share_no_disk_with_configs_from_git_and_the_store_on_s3(lab, s3, kubernetes_bed):
    repository, bucket = lab.folder / "repository.git", s3.bucket()
    bundle = {
        "name": "models",
        "classpath": "airflow.providers.git.bundles.git.GitDagBundle",
        "kwargs": {"repo_url": str(repository), "tracking_ref": "main", "subdir": "dags"},
    }
    settings = {
        "AIRFLOW__CORE__EXECUTOR": "tests.airflow.workers.TwoWorkers",
        "AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_CONFIG_LIST": json.dumps([bundle]),
        "AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_STORAGE_PATH": str(lab.home / "bundles"),
        "TRAINFLOW_CONFIGS": "",
    }
    with kubernetes_bed.namespace("restricted") as namespace:
        lab.cluster(namespace.cluster(), namespace.connection)
        lab.credentials.connections["s3"] = s3.connection
        lab.write("data/loss.txt", "0.25")
        lab.model(
            program=PROGRAM,
            command="python3 train.py {{ data.d }}",
            data={"d": "../../data/loss.txt"},
            store={"url": bucket, "connection": "s3"},
            checkpoints={"pattern": "step-{step}"},
            metrics={"loss": {"pattern": r"loss (\S+)", "goal": "min"}},
            promote="loss",
        )
        lab.write("dags/trainflow_dags.py", (REPOSITORY / "dags/trainflow_dags.py").read_text())
        folders = ("configs", "code", "data", "dags")
        git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", f"--git-dir={repository}")
        output_of(*git, "init", "--bare", "--initial-branch=main")
        for command in (("add", *folders), ("commit", "--message=A model")):
            output_of(*git, "--work-tree=.", *command)
        for folder in folders:
            shutil.rmtree(lab.folder / folder)

        with deployed(lab, **settings) as airflow:
            assert airflow.trigger("model").wait() == "success"
            page = airflow.http.get("/trainflow/runs").text
            (first,) = re.findall(r'href="(/trainflow/runs/model/[^"]+)"', page)
            assert airflow.http.post(f"{first}/rerun").status_code == 303
            assert [run.wait() for run in airflow.dag_runs("model")] == ["success", "success"]

        eventually(lambda: not namespace.objects("jobs,pods"), 30)
        started = [
            event["involvedObject"]["name"] for event in namespace.objects("events") if event["reason"] == "Started"
        ]

    best = json.loads(s3.files.cat(f"{bucket}/model/best.json"))
    record = json.loads(s3.files.cat(f"{bucket}/model/runs/{best['run_id']}/run.json"))
    assert (record["metrics"], s3.files.cat(record["checkpoint"]["path"])) == ({"loss": 0.25}, b"0.25")
    assert record["run_id"] in page
    assert sum(name.startswith("trainflow-files-") for name in started) == 2  # One for each run.
    logs = {disk.name: {path.name for path in disk.glob("airflow/logs/*/*/*")} for disk in lab.home.glob("disks/*")}
    assert ("task_id=prepare" in logs["a"] - logs["b"], "task_id=stage_data" in logs["b"] - logs["a"]) == (True, True)
