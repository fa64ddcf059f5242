"""One Ctrl-C, or `trainflow cancel`, at any moment of any task ends the run as cancelled, with no job."""

import contextlib
import json
import os
import signal
import subprocess

import psutil
import pytest

from tests.beds import eventually
from tests.lab import BIN, processes_of
from trainflow.agent import processes
from trainflow.cli import embedded
from trainflow.runs.attempts import ending
from trainflow.runs.steps import collect, promote, train

SAVE = "echo loss 1; echo w >{{ output_dir }}/step-1"
KEYS = {
    "command": SAVE,
    "checkpoints": {"pattern": "step-{step}"},
    "metrics": {"loss": {"pattern": r"loss (\S+)", "goal": "min"}},
    "promote": "loss",
}
PHASES = ["prepare", "stage_data", "package_code", "environment", "preprocess", "setup", "evaluate", "collect", "sweep"]


def held_in(lab, phase, name="model"):
    """Writes a model that makes the file `reached` in that phase, and stays there until `go` exists."""
    wait = f"touch {lab.folder}/reached; until [ -e {lab.folder}/go ]; do sleep .1; done"
    lab.write("code/requirements.txt", "")
    lab.write("set/a", "a")

    def agent_that_waits_in(request):
        """The real agent, but for a pause."""
        hook = f"lambda frame, *_: frame.f_code.co_name == {request!r} and os.system({wait!r}) and None"
        lab.write(
            "pause.py", f"import os, sys\nsys.settrace(lambda *args: ({hook})(*args) or None)\nexec(sys.argv[1])\n"
        )
        line = f'[ "$3" = -c ] && exec python3 -I -S {lab.folder}/pause.py "$4"\nexec python3 "$@"'
        lab.write("python", f"#!/bin/sh\n{line}\n").chmod(0o755)
        lab.cluster({"type": "local", "python": str(lab.folder / "python")})

    keys = {
        "stage_data": {"data": {"d": "../../set"}},
        "package_code": {"code": "../../code"},
        "environment": {"code": "../../code", "environment": "requirements.txt"},
        "preprocess": {"preprocess": {"tokens": {"command": wait}}},
        "setup": {"setup": wait},
        "evaluate": {"evaluate": {"command": wait}},
        "sweep": {"setup": wait, "params": {"x": 1}, "sweep": {"params": {"x": [1, 2, 3]}, "parallel": 2}},
    }.get(phase, {})
    requests = {"prepare": "open_root", "stage_data": "batch", "package_code": "batch", "collect": "send_file"}
    if phase in requests:
        agent_that_waits_in(requests[phase])
    elif phase == "environment":
        lab.cluster({"type": "local", "build": {"setup": [wait]}})
    lab.model(name, **KEYS, **keys)


@contextlib.contextmanager
def started(lab, *argv, env=None):
    (temporary := lab.folder / "tmp").mkdir()
    env = (env or lab.environment()) | {"TMPDIR": str(temporary)}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(argv, env=env, **options) as command:
        try:
            yield command
        finally:
            lab.write("go", "")
            command.kill()


def records(lab):
    return [json.loads(path.read_text()) for path in sorted(lab.store.glob("*/*/*/run.json"))]


def assert_cancelled(lab, command, phase):
    if phase == "collect":  # What was saved is collected all the same.
        eventually(lambda: records(lab)[0]["state"] == "cancelled")
        lab.write("go", "")
    said = command.communicate(timeout=120)[0]
    (record,) = (each for each in records(lab) if not each["parent"])
    assert (command.returncode, record["state"], record["collected"]) == (1, "cancelled", True), said
    assert bool(record["checkpoint"]) == (phase in ("evaluate", "collect"))
    assert [each["state"] for each in records(lab)] == ["cancelled"] * len(records(lab))
    assert not [pid for each in records(lab) for pid in processes_of(each["run_id"])]
    assert not list(lab.store.glob("model/*.json"))
    eventually(lambda: not processes.with_variable(f"TMPDIR={lab.folder}/tmp"), 20)
    return said


def in_ci(*names):
    return pytest.mark.parametrize(
        "phase", [pytest.param(each, marks=() if each in names else pytest.mark.soak) for each in PHASES]
    )


@in_ci("stage_data", "collect")
def test_ctrl_c(airflow_lab, phase):
    held_in(lab := airflow_lab, phase)
    with started(lab, BIN / "trainflow", "sweep" if phase == "sweep" else "run", "model") as command:
        eventually((lab.folder / "reached").exists, 150)
        os.killpg(command.pid, signal.SIGINT)
        said = assert_cancelled(lab, command, phase)
    assert ("the run was interrupted" in said, "Traceback" in said) == (True, False)


@in_ci("prepare")
def test_ctrl_c_under_airflow_dags_test(airflow_lab, phase):
    held_in(lab := airflow_lab, phase)
    env = lab.environment() | embedded.environment(lab.configs)
    with started(lab, *embedded.AIRFLOW, "dags", "test", "model" + ".sweep" * (phase == "sweep"), env=env) as command:
        eventually((lab.folder / "reached").exists, 150)
        os.killpg(command.pid, signal.SIGINT)
        assert_cancelled(lab, command, phase)


@in_ci("environment")
def test_trainflow_cancel(airflow_lab, phase):
    held_in(lab := airflow_lab, phase)
    with started(lab, BIN / "trainflow", "sweep" if phase == "sweep" else "run", "model") as command:
        eventually((lab.folder / "reached").exists, 150)
        assert "is cancelled" in lab.cli("cancel", "model").stdout
        assert_cancelled(lab, command, phase)


def test_ctrl_c_while_airflow_starts_leaves_no_run(airflow_lab):
    (lab := airflow_lab).model(**KEYS)
    with started(lab, BIN / "trainflow", "run", "model") as command:
        eventually(lambda: any(map(processes.is_python, processes.descendants(command.pid))))
        eventually(lambda: processes.catches(command.pid, signal.SIGTERM))
        os.killpg(command.pid, signal.SIGINT)
        said = command.communicate(timeout=60)[0]
    assert (command.returncode, "interrupted before it began" in said, records(lab)) == (1, True, [])


@pytest.mark.soak
@pytest.mark.parametrize("phase", ["setup", "evaluate", "preprocess"])
def test_a_second_ctrl_c_skips_collecting_but_leaves_no_job(airflow_lab, phase):
    held_in(lab := airflow_lab, phase)
    with started(lab, BIN / "trainflow", "run", "model") as command:
        eventually((lab.folder / "reached").exists, 150)
        os.killpg(command.pid, signal.SIGINT)
        next(line for line in command.stdout if line.startswith("Stopping"))
        os.killpg(command.pid, signal.SIGINT)
        said = command.communicate(timeout=60)[0]
        assert {(each["state"], *processes_of(each["run_id"])) for each in records(lab)} == {("cancelled",)}
    assert (command.returncode, f"trainflow collect {records(lab)[0]['run_id']}" in said) == (1, True)


@pytest.mark.parametrize("with_airflow", [pytest.param(False, marks=pytest.mark.soak), True])
def test_a_command_that_is_killed_leaves_no_temporary_folder(airflow_lab, with_airflow):
    held_in(lab := airflow_lab, "prepare")
    with started(lab, BIN / "trainflow", "run", "model") as command:
        eventually((lab.folder / "reached").exists, 150)
        airflow = [child.pid for child in psutil.Process(command.pid).children() if "dags" in child.cmdline()]
        assert list((lab.folder / "tmp").glob("trainflow-*"))
        processes.send([command.pid, *(airflow if with_airflow else ())], signal.SIGKILL)
    eventually(lambda: not list((lab.folder / "tmp").glob("trainflow-*")))
    assert records(lab)[0]["state"] == ("running" if with_airflow else "succeeded")


def test_a_run_whose_tasks_were_stopped_in_airflow_is_cancelled_and_goes_on_when_they_are_cleared(lab):
    run = lab.stage(
        preprocess={"tokens": {"command": "touch {{ output_dir }}/a"}}, evaluate={"command": "true"}, **KEYS
    )
    assert (collect.collect(run).state, run.read().error) == ("cancelled", "the run was stopped before training began")

    lab.run_stage(run, "preprocess_tokens")
    lab.drive_training(run)
    ending.abandon(run, "it was stopped")
    assert run.read().state == "cancelled"
    assert (collect.collect(run).state, run.read().error) == ("cancelled", "the run was stopped before its evaluation")

    lab.run_stage(run, "evaluate")
    assert collect.collect(run).state == "succeeded"


def test_a_run_that_is_stopped_between_two_attempts_is_cancelled(lab):
    run = lab.stage(command="[ $TRAINFLOW_ATTEMPT = 2 ] || kill -9 $$", recovery={"in_place": False})
    watch = train.advance(run, owner := train.take_over(run, 0))
    ending.await_end(run.workspace().backend, watch.job, 60)
    ending.conclude(run, run.read().attempts[0], owner)

    assert (collect.collect(run).state, lab.drive(run).state) == ("cancelled", "succeeded")


def test_a_run_that_is_cancelled_after_its_training_keeps_its_model_for_a_person_to_promote(lab):
    lab.drive_training(run := lab.stage(**KEYS))
    ending.cancel(run)

    assert (collect.collect(run).state, promote.review(run)) == ("cancelled", "the run's state is cancelled")
    assert promote.promote_by_hand(run, "me", "")
