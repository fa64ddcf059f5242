"""The commands, on models with stages or a sweep."""

import json
import os
import pty
import re
import signal
import subprocess

import pytest

from tests.beds import WITH_THIS_PYTHON, eventually
from tests.lab import BIN, processes_of, targets_in_ci
from tests.workloads.parity import shipped

STAGED = {
    "preprocess": {"tokens": "echo splitting; touch {{ output_dir }}/a"},
    "command": "echo training; touch {{ output_dir }}/step-1",
    "checkpoints": {"pattern": "step-{step}"},
    "evaluate": "echo scoring {{ checkpoint }} | cut -c-7",
}
SWEPT = {
    "params": {"x": {"type": "integer"}, "y": 0},
    "metrics": {"loss": {"pattern": r"loss (\S+)", "goal": "min"}},
    "sweep": {"params": {"x": [2, 1, 3], "y": [5, 6]}, "parallel": 2},
}


def test_plan_logs_and_runs_cover_the_stages(lab):
    lab.train(**STAGED)
    first, second = lab.run.id, lab.train().run_id

    plan = json.loads(lab.cli("plan", "model", "--json").stdout)
    assert list(plan["stages"]) == ["preprocess_tokens", "evaluate"]
    assert "/trees/SHA256-OF-checkpoint" in plan["stages"]["evaluate"]["processes"][0]["argv"][-1]
    assert re.findall(r"######## (\w+)", lab.cli("plan", "model").stdout) == ["preprocess_tokens", "train", "evaluate"]
    everything = lab.cli("logs", first)
    assert re.findall(r"\[rank 0\] (\w+)", everything.stdout) == ["splitting", "training", "scoring"]
    assert re.findall(r"==> (\w+) <==", everything.stderr) == ["preprocess_tokens", "train", "evaluate"]
    assert lab.cli("logs", second, "--stage", "tokens", "--rank", 0).stdout == "splitting\n"
    assert "did you mean 'evaluate'?" in lab.cli("logs", "model", "--stage", "eval", status=2).stderr
    assert [run["run_id"] for run in json.loads(lab.cli("runs", "--json").stdout)] == [second, first]


def test_sweep_prints_its_record_and_a_given_param_is_not_searched(airflow_lab):
    lab = airflow_lab
    lab.model(command="echo loss {{ params.x * params.y }}", **SWEPT)
    lab.model("plain", command="true")
    assert "plain.yaml:1: the model has no 'sweep'" in lab.cli("sweep", "plain", status=2).stderr

    record = json.loads(lab.cli("sweep", "model", "-p", "y=10", "--json").stdout)

    assert (record["state"], record["best"] in record["trials"]) == ("succeeded", True)
    assert (record["best"]["params"], record["best"]["metrics"]) == ({"x": 1, "y": 10}, {"loss": 10})
    assert [trial["state"] for trial in record["trials"]] == ["succeeded"] * 3
    assert lab.cli("logs", record["best"]["run_id"], "--rank", 0).stdout == "loss 10\n"


@pytest.mark.soak
def test_a_terminal_shows_a_live_table_and_ctrl_c_stops_every_trial(airflow_lab):
    lab = airflow_lab
    lab.model(command="echo loss 0.625; sleep 600", **SWEPT)
    ours, theirs = pty.openpty()
    env = lab.environment() | {"TERM": "xterm", "COLUMNS": "120"}
    shown = b""
    with subprocess.Popen([BIN / "trainflow", "sweep", "model"], env=env, stdout=theirs, stderr=theirs) as command:
        os.close(theirs)
        try:
            while not re.search(rb"1 +running +0\.625 .*\n.*2 +running +0\.625 ", shown):
                shown += os.read(ours, 1 << 16)
        finally:
            command.send_signal(signal.SIGINT)

    runs = [json.loads(path.read_text()) for path in lab.store.glob("model/runs/*/run.json")]
    assert (command.returncode, [run["state"] for run in runs]) == (1, ["cancelled"] * 3)
    eventually(lambda: not [pid for run in runs for pid in processes_of(run["run_id"])], 10)


@pytest.mark.long
@targets_in_ci()
def test_the_tuning_example_preprocesses_sweeps_evaluates_and_promotes(airflow_lab, target):
    lab = airflow_lab
    name = shipped(lab, "digits-tuning", setup=WITH_THIS_PYTHON)
    params = ["steps=800", "trials=2", "learning_rate=0.05"]

    done = lab.cli("sweep", name, "--json", *(f"-p{each}" for each in params))

    record = json.loads(done.stdout)
    assert (record["best"]["metrics"]["accuracy"] > 0.95, record["promotion"]) == (True, "promoted")
    assert [stage["config"]["stage"]["task"] for stage in lab.stage_records()].count("preprocess_splits") == 1
