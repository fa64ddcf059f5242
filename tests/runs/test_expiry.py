"""A job stops itself when its DAG run times out, with no controller to tell it."""

import time

from tests.beds import eventually
from tests.lab import processes_of
from trainflow.runs.attempts import ending
from trainflow.runs.attempts.submission import expire_at
from trainflow.runs.steps import collect, train

SAVES_WHEN_STOPPED = """trap 'touch "$TRAINFLOW_OUTPUT_DIR/step-5"; exit' TERM; echo up; sleep 600 & wait"""


def test_a_running_job_saves_and_stops_at_the_time_that_it_was_last_given(lab):
    run = lab.stage(command=SAVES_WHEN_STOPPED, checkpoints={"pattern": "step-{step}"})
    owner = train.take_over(run, 0)
    expire_at(run, time.time() + 3600)
    train.advance(run, owner)
    lab.await_output("up", run)

    expire_at(run, time.time())

    eventually(lambda: not processes_of(run.id))
    record = collect.collect(run)
    assert (record.checkpoint.step, [attempt.cause for attempt in record.attempts]) == (5, ["cancelled"])
    assert "dagrun_timeout" in record.attempts[0].message


def test_a_job_that_leaves_the_queue_too_late_starts_no_rank(lab):
    run = lab.stage(command="echo up; sleep 600")
    owner = train.take_over(run, 0)
    expire_at(run, time.time() - 1)
    watch = train.advance(run, owner)

    eventually(lambda: ending.is_over(run.workspace().backend, watch.job))
    assert ([attempt.cause for attempt in collect.collect(run).attempts], "up" in lab.output(run)) == (
        ["cancelled"],
        False,
    )
