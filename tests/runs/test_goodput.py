"""How wall time is split, from plain records."""

from datetime import UTC, datetime

import pytest

from trainflow.runs.results.goodput import goodput
from trainflow.runs.state.parts import AttemptRecord


@pytest.mark.parametrize("skew", [0, 5000, -5000])
def test_each_second_counts_once_whatever_the_clusters_clock_says(skew):
    def attempt(number, cause, submitted, moments, saved=None, **fields):
        names = ("opened", "started", "stepped", "failed", "ended")
        return AttemptRecord(
            number=number,
            cause=cause,
            submitted_at=datetime.fromtimestamp(10_000 + submitted, UTC),
            ended_at=datetime.fromtimestamp(10_000 + moments[-1], UTC),
            times={name: 10_000 + skew + moment for name, moment in zip(names, moments, strict=True)},
            saved_at=saved and 10_000 + skew + saved,
            **fields,
        )

    found = goodput(
        [
            attempt(1, "killed", 0, (60, 65, 70, 200, 201), saved=170),
            attempt(2, "node_failure", 201, (201, 202, 205, 225, 230), in_job_of=1),
            attempt(3, "completed", 240, (300, 305, 310, 1000, 1000)),
        ]
    )

    assert (found.start, found.training, found.lost) == (10, 790, 50)
    assert (found.queue, found.recovery, found.ratio) == (120, 30, 0.79)


def test_a_run_of_the_first_release_has_none():
    assert goodput([AttemptRecord(number=1, cause="completed")]) is None
