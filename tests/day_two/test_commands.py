"""`run --detach`, `resume` and `rerun` through the real command and its DAG."""

import json
import re

import pytest

from tests.beds import eventually
from tests.day_two import COUNTING, edit_code
from trainflow.cli.adoption import free_notes


def record_of(lab, run_id):
    return json.loads((lab.store / f"model/runs/{run_id}/run.json").read_text())


def test_a_detached_run_has_the_code_and_file_of_that_moment_and_can_be_resumed(airflow_lab):
    lab = airflow_lab
    lab.model(**COUNTING)

    run_id = lab.cli("run", "model", "--detach", "-p", "dies_at=3").stdout.strip()
    assert (record_of(lab, run_id)["state"], record_of(lab, run_id)["attempts"]) == ("running", [])
    edit_code(lab)
    written = (lab.configs / "models/model.yaml").read_text()
    lab.write("configs/models/model.yaml", "command: [")

    assert "step 2 loss 0.5" in lab.cli("logs", "-f", run_id).stdout
    ((_, note),) = eventually(lambda: list(free_notes(lab.configs)))
    assert (note.tasks["train"], note.conf["dies_at"]) == ("failed", 3)
    lab.write("configs/models/model.yaml", written)
    resumed = json.loads(lab.cli("resume", "model", "-p", "dies_at=0", "--json").stdout)
    with open(resumed["result"]["path"]) as file:
        assert (resumed["resume_of"], file.read()) == (run_id, "old old new new\n")
    assert re.findall(r"\S+=\S+", lab.cli("runs").stdout) == ["dies_at=0", "dies_at=3"]


@pytest.mark.soak
def test_a_detached_run_that_is_cancelled_at_once_starts_no_job(airflow_lab):
    lab = airflow_lab
    lab.model(command="sleep 100", preprocess={"made": "sleep 100"})
    run_id = json.loads(lab.cli("run", "model", "-d", "--json").stdout)["run_id"]
    lab.cli("cancel", run_id)
    eventually(lambda: record_of(lab, run_id)["collected"] and list(free_notes(lab.configs)), 90)
    assert (record_of(lab, run_id)["state"], record_of(lab, run_id)["attempts"]) == ("cancelled", [])
    assert [record for record in lab.stage_records() if record["attempts"]] == []


@pytest.mark.soak
def test_a_rerun_has_its_stages_without_a_model_file_and_stops_at_changed_data(airflow_lab):
    lab = airflow_lab
    lab.write("data.txt", "one")
    stages = {"preprocess": {"made": "cp {{ data.text }} {{ output_dir }}"}, "evaluate": "cat {{ checkpoint }}"}
    first = lab.train(data={"text": "../../data.txt"}, **COUNTING, **stages)
    (lab.configs / "models/model.yaml").unlink()

    record = json.loads(lab.cli("rerun", first.run_id, "--json").stdout)

    assert (record["rerun_of"], record["result"]["files"], list(record["children"])) == (
        first.run_id,
        first.result.files,
        ["evaluate"],
    )
    lab.write("data.txt", "two")
    assert f"data.text has changed since run {first.run_id}" in lab.cli("rerun", first.run_id, status=1).stderr
