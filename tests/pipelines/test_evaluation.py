"""The evaluation judges the stored result, and the run depends on it."""

import json

import pytest

from tests.beds import eventually
from tests.lab import processes_of, targets_in_ci
from trainflow.admin.gc import clean_up
from trainflow.errors import TrainflowError
from trainflow.report import run_page
from trainflow.runs.attempts import ending
from trainflow.runs.state.bookmarks import read_bookmark
from trainflow.runs.steps import collect, promote

TRAINS = {
    "params": {"weights": 0.5},
    "command": "echo loss 2; echo accuracy 0.99; echo {{ params.weights }} > {{ output_dir }}/step-1",
    "checkpoints": {"pattern": "step-{step}"},
    "metrics": {"loss": {"pattern": r"loss (\S+)", "goal": "min"}, "accuracy": r"accuracy (\S+)"},
    "promote": "accuracy",
}
SCORES = {"accuracy": {"pattern": r"accuracy (\S+)", "goal": "max"}}


def evaluating(command="echo accuracy $(cat {{ checkpoint }})", **more):
    return {**TRAINS, "evaluate": {"command": command, "metrics": SCORES, **more}}


def latest(lab):
    return (read_bookmark(lab.run.store, "model", "latest") or {}).get("metrics")


@targets_in_ci("local", "slurm")
def test_its_metrics_join_the_runs_and_decide_promotion(lab, target):
    command = "echo accuracy $(cat {{ checkpoint }}); echo {{ run.id }} > {{ output_dir }}/report.txt"
    record = lab.train(**evaluating(command, resources={"nodes": target}))

    assert (record.state, record.metrics, latest(lab)) == ("succeeded", *[{"accuracy": 0.5, "loss": 2}] * 2)
    assert promote.promote(lab.run) is None
    evaluation = lab.run.child("evaluate")
    assert evaluation.store.read(f"{evaluation.path}/files/output_dir/report.txt") == f"{record.run_id}\n".encode()


def test_a_run_that_evaluates_worse_is_not_promoted(lab):
    lab.train(**evaluating())
    promote.promote(lab.run)
    lab.train(given={"weights": 0.4})
    assert "accuracy is 0.4, no better than the 0.5" in promote.promote(lab.run)


def test_trainings_value_never_stands_in_for_one_that_the_evaluation_did_not_report(lab):
    record = lab.train(**evaluating("true"))
    assert (record.metrics, record.warnings) == (
        {"loss": 2},
        ["evaluation: it reported no accuracy; check that metric"],
    )
    assert promote.promote(lab.run) == "accuracy is missing"


def test_a_failure_keeps_the_checkpoint_and_clearing_evaluates_the_corrected_code_without_training(lab):
    lab.write("code/score.sh", "echo no such module; exit 1")
    record = lab.train(**evaluating("bash score.sh {{ checkpoint }}"), code="../../code")

    assert (record.state, record.result.step, record.metrics, latest(lab)) == ("failed", 1, {"loss": 2}, None)
    assert (record.error.startswith("evaluate failed: "), "| no such module" in record.error) == (True, True)
    assert "program_error" in run_page(lab.run).partition("<h2>Stages</h2>")[2]
    with pytest.raises(TrainflowError, match="no such module"):  # A retry is not a person's wish.
        lab.run_stage(lab.run, "evaluate")
    list(clean_up(lab.run.workspace().backend, [lab.run.store], lab.project.has_model, 0, False, False))

    lab.write("code/score.sh", 'echo accuracy "$(cat "$1")$2"')
    lab.model(**evaluating("bash score.sh {{ checkpoint }} 1"), code="../../code")
    lab.run.read_again = lambda: lab.project.model("model").resolve({}, lab.run.config.run)
    lab.run_stage(lab.run, "evaluate", generation=1)
    again = collect.collect(lab.run)

    assert (again.state, again.error, again.attempts, again.code) == ("succeeded", None, record.attempts, record.code)
    assert (again.metrics["accuracy"], latest(lab)["accuracy"], len(lab.stage_records())) == (0.51, 0.51, 2)


def test_a_result_that_is_damaged_in_the_store_is_not_evaluated(lab):
    record = lab.train(**evaluating("false"))
    list(clean_up(lab.run.workspace().backend, [lab.run.store], lab.project.has_model, 0, False, False))
    lab.write(record.result.path, "0.9\n")
    with pytest.raises(TrainflowError, match="step-1 is damaged"):
        lab.run_stage(lab.run, "evaluate", generation=1)
    assert collect.collect(lab.run).state == "failed"


def test_training_that_leaves_no_checkpoint_is_not_evaluated(lab):
    record = lab.train(**evaluating() | {"command": "true"})
    assert (record.state, "no complete checkpoint" in record.error, lab.stage_records()) == ("failed", True, [])


def test_while_it_runs_the_run_is_running_and_gc_and_collect_keep_off_and_cancel_stops_it(lab):
    run, end = lab.start(**evaluating("echo up; sleep 600"))
    lab.await_output("up", evaluation := eventually(lambda: run.child("evaluate")))

    (cleanup,) = clean_up(run.workspace().backend, [run.store], lab.project.has_model, 0, False, False)
    assert (run.read().state, cleanup.runs, cleanup.kept[run.id]) == ("running", [], "it is being evaluated")
    assert f"{evaluation.id} is still running" in lab.cli("collect", run.id, status=1).stderr
    ending.cancel(run)

    record = end.result(60)
    assert (record.state, record.result.step, processes_of(evaluation.id), latest(lab)) == ("cancelled", 1, [], None)


def test_metrics_are_read_from_an_indented_json_file(lab):
    results = json.dumps({"eval_accuracy": 0.75, "tasks": {"mmlu": {"acc": 0.5}}}, indent=4)
    metrics = {
        "accuracy": {"file": "r.json", "key": "eval_accuracy", "goal": "max"},
        "mmlu": {"file": "r.json", "key": "tasks.mmlu.acc"},
    }
    record = lab.train(**evaluating(f"echo '{results}' > $TRAINFLOW_OUTPUT_DIR/r.json", metrics=metrics))
    assert record.metrics == {"accuracy": 0.75, "mmlu": 0.5, "loss": 2}
