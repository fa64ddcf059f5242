"""A regular expression that takes for ever on some line costs a warning, and never a run."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from tests.beds import eventually
from tests.lab import targets_in_ci
from trainflow.agent import patterns, processes
from trainflow.runs.cautions import cautions
from trainflow.runs.steps import promote

SLOW = r"^(?:\w+\s?)+: (\S+)$"
SENTENCE = "echo Loading the pretrained weights from the previous checkpoint and preparing the loaders."
SAVE = "touch {{ output_dir }}/step-1"


@targets_in_ci("ssh")
@pytest.mark.parametrize("is_last", [False, True])
def test_a_slow_line_is_skipped_and_blocks_promotion_only_if_it_may_hold_the_value(lab, target, is_last):
    lines = [SENTENCE, "echo loss: 0.5"][:: -1 if is_last else 1]
    keys = {"metrics": {"loss": {"pattern": SLOW, "goal": "min"}}, "checkpoints": {"pattern": "step-{step}"}}

    record = lab.train(command="; ".join([*lines, SAVE]), promote="loss", **keys)

    assert (record.state, record.metrics) == ("succeeded", {"loss": 0.5})
    assert ["its pattern was too slow" in warning for warning in record.warnings] == [True]
    assert ("may be wrong" in (promote.promote(lab.run) or "")) == is_last


def test_a_job_goes_on_under_a_slow_step_pattern_and_a_slow_rule(lab):
    command = f"{SENTENCE}; sleep .3; echo 7: 0.5; [ $TRAINFLOW_ATTEMPT = 2 ] || exit 9"
    rules = [{"log": SLOW + "!", "then": "stop"}, {"exit_code": 9, "then": "restart"}]
    stepped = r"^(?P<step>(?:\w+\s?)+): (\S+)$"

    record = lab.train(command=command, metrics={"loss": stepped}, recovery={"rules": rules, "stall_timeout": "1m"})

    assert (record.state, len(record.attempts), record.step) == ("succeeded", 2, 7)
    assert lab.output().count("is too slow for a line like 'Loading the") == 2


def test_a_pattern_that_is_slow_on_every_line_is_given_up(monkeypatch):
    monkeypatch.setattr(patterns, "_IN_ALL", 0.2)
    slow, quick = patterns.Pattern(SLOW), patterns.Pattern(r"(\w+)\.")
    with patterns.timed():
        found = [(slow.is_in(SENTENCE), quick.is_in(SENTENCE)) for _ in range(300)]
    assert (set(found), slow.is_spent, quick.is_spent) == ({(False, True)}, True, False)


def test_such_a_pattern_is_named_before_the_run(lab):
    (caution,) = cautions(lab.resolve(command="true", metrics={"loss": SLOW, "other": r".*loss: (\S+)"}))
    assert f"model.yaml:3: metrics: '{SLOW}' is too slow" in caution


def test_an_agent_at_work_ends_with_the_command_that_started_it():
    program = """if True:
        import sys
        from trainflow.agent import files
        from trainflow.transport.channel import LocalTransport
        from trainflow.transport.remote import Remote
        (remote := Remote(LocalTransport(), sys.executable)).exists("/")
        print(flush=True)
        remote.call(files.sha256_of, "/dev/zero")
    """
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as command:
        command.stdout.readline()
        (agent,) = processes.descendants(command.pid)
        eventually(lambda: "/dev/zero" in [os.path.realpath(fd) for fd in os.scandir(f"/proc/{agent}/fd")])
        command.kill()
    try:
        eventually(lambda: not processes.birth(agent), 20)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(agent, signal.SIGKILL)
