"""A run changes its cluster under a real scheduler and triggerer."""

import pytest

from tests.beds import eventually
from tests.moves import KEYS, told
from trainflow.runs.state.record import Record

pytestmark = [pytest.mark.xdist_group("airflow"), pytest.mark.timeout(900), pytest.mark.soak]


def test_a_step_that_stays_queued_takes_the_run_along_and_a_person_sends_it_to_a_cluster_that_is_not_listed(airflow):
    lab, places = airflow.lab, ("slurm", "k8s", "local")
    overrides = {name: {"env": {"WHERE": name, "ENOUGH": int(name == "local")}} for name in places}
    overrides["slurm"] |= {"slurm": {"begin": "now+1hour"}, "recovery": {"queue_timeout": "5s"}}
    step = {"place": "echo $WHERE > {{ output_dir }}/name"}
    lab.model("roams", cluster=["slurm", "k8s"], **KEYS, preprocess=step, overrides=overrides)

    run = airflow.trigger("roams", cluster="slurm, k8s")  # As the form sends it.
    run.await_task("preprocess_place", "success")
    eventually(lambda: "on k8s step 2" in lab.cli("logs", "roams").stdout, 300)
    run.await_task("train", "deferred")
    lab.cli("move", "roams", "local")

    assert run.wait() == "success"
    record = Record.model_validate(run.record)
    assert told(record) == [("k8s", "moved"), ("local", "completed")]
    assert [(each.source, each.why) for each in record.moves] == [("slurm", "queued"), ("k8s", "asked")]
    assert "the run has moved from k8s to local" in run.log("train")


def test_a_triggerer_that_cannot_see_the_job_lets_a_person_move_the_run(airflow, own_namespace):
    lab = airflow.lab
    overrides = {name: {"env": {"WHERE": name, "ENOUGH": int(name == "local")}} for name in ("k8s", "local")}
    lab.model("stranded", cluster=["k8s", "local"], **KEYS, overrides=overrides)
    run = airflow.trigger("stranded")
    run.await_task("train", "deferred")

    with own_namespace.cut_off():
        eventually(lambda: "running (waiting)" in lab.cli("runs", "stranded").stdout, 300)
        assert "may still be running" in lab.cli("move", "stranded", "local").stdout
        assert run.wait() == "success"

    assert told(Record.model_validate(run.record)) == [("k8s", "moved"), ("local", "completed")]
    assert f"removed {run.record['run_id']}" in lab.cli("gc", "k8s").stdout
