"""The recovery policy, from plain observations."""

import pytest

from trainflow.agent.observations import Event, Exit, JobState, Observed, Outcome, ResumePoint
from trainflow.agent.policy import Rules, decide, diagnose

RULES = Rules(restarts=3, max_attempts=100)
ENDED = JobState("ended")


def failed(rank, code, at=0.0, **facts):
    return Exit(f"rank-{rank}", f"rank {rank}", 0, "n1", rank, code, at, **facts)


def replay(history, rules=RULES):
    """Decide on each attempt in turn. A cause with a + has saved a new checkpoint."""
    attempts, points = [], []
    for number, word in enumerate(history.split(), 1):
        if "+" in word:
            points.append(ResumePoint(f"label-{number}", f"step-{number}.pt", number, number))
        observed = Observed(status={"cause": word.rstrip("+")}, job=ENDED, resume_points=points)
        this = Outcome(number, resumed_from="somewhere" if number > 1 and points else None)
        attempts.append(decide(observed, [*attempts, this], rules).outcome)
    return attempts


@pytest.mark.parametrize(
    ("history", "restarts", "last"),
    [
        ("killed", 3, "relaunch"),
        ("killed preempted node_failure", 3, "relaunch"),
        ("killed preempted node_failure stalled", 3, "stop"),
        ("killed killed killed+ killed killed killed", 3, "relaunch"),
        ("program_error", 3, "stop"),
        ("program_error+", 3, "relaunch"),
        ("time_limit+ time_limit+ time_limit+", 1, "relaunch"),
        ("time_limit+ time_limit", 3, "stop"),
        ("out_of_memory+ out_of_memory", 3, "stop"),
        ("cannot_start+", 3, "stop"),
        ("cancelled+", 3, "stop"),
        ("completed+", 3, "stop"),
        ("killed+", 0, "stop"),
    ],
)
def test_the_cause_and_progress_decide_on_a_relaunch(history, restarts, last):
    verdicts = [attempt.verdict for attempt in replay(history, RULES._replace(restarts=restarts))]
    assert verdicts == ["relaunch"] * (len(history.split()) - 1) + [last]


def test_max_attempts_ends_even_a_run_that_makes_progress():
    assert [each.verdict for each in replay("killed+ killed+", Rules(3, 2))] == ["relaunch", "stop"]


def test_an_error_straight_after_resuming_falls_back_one_checkpoint_once():
    *_, first, second = replay("killed+ killed+ program_error program_error")
    assert (first.verdict, first.suspect, second.verdict, second.suspect) == ("relaunch", "label-2", "stop", None)


@pytest.mark.parametrize(("asker", "verdict"), [("old", "stop"), (None, "stop"), ("new", "relaunch")])
def test_a_job_that_a_replaced_task_cancelled_is_relaunched(asker, verdict):
    observed = Observed(stop={"cause": "cancelled", "message": "cleared", "owner": "old"}, job=ENDED)
    assert decide(observed, [Outcome(1)], RULES, asker).outcome.verdict == verdict


@pytest.mark.parametrize(
    ("failures", "cause", "rank"),
    [
        ([failed(0, 1, at=2), failed(1, 1, at=1)], "program_error", 1),
        ([failed(0, 1, at=1, tail="Connection reset by peer"), failed(1, -9, at=2)], "killed", 1),
        ([failed(None, 1, at=1), failed(1, 137, at=2, oom_killed=True)], "out_of_memory", 1),
        ([failed(0, 1, tail="CUDA out of memory")], "out_of_memory", 0),
        ([failed(0, 1, tail="out of memory, retrying" + "\nfine" * 5)], "program_error", 0),
        ([failed(0, 127)], "cannot_start", 0),
        ([failed(None, 1, ranks_started=False)], "cannot_start", None),
    ],
)
def test_the_earliest_failure_that_is_no_consequence_gives_the_cause(failures, cause, rank):
    found = diagnose(Observed(failures=failures))
    assert (found["cause"], found["failed_rank"]) == (cause, rank)


@pytest.mark.parametrize(
    ("leader", "scheduler", "cancelled", "cause"),
    [
        ("completed", "time_limit", True, "completed"),
        ("terminated", None, True, "cancelled"),
        ("program_error", None, True, "program_error"),
        ("terminated", "preempted", False, "preempted"),
        ("terminated", None, False, "killed"),
        ("killed", "out_of_memory", False, "out_of_memory"),
        ("program_error", "node_failure", False, "node_failure"),
        ("program_error", "cancelled", False, "program_error"),
        ("stalled", "time_limit", False, "stalled"),
        (None, "node_failure", False, "node_failure"),
    ],
)
def test_the_leader_the_scheduler_and_a_cancel_are_weighed(leader, scheduler, cancelled, cause):
    stop = {"cause": "cancelled", "message": "by hand"} if cancelled else None
    observed = Observed(status={"cause": leader} if leader else {}, stop=stop, job=JobState("ended", reason=scheduler))
    assert diagnose(observed)["cause"] == cause


@pytest.mark.parametrize(
    ("observed", "cause"),
    [
        (Observed(job=ENDED), "cannot_start"),
        (Observed(status={"state": "running"}, job=ENDED), "killed"),
        (Observed(status={"cause": "terminated"}, job=ENDED, signal_means_preemption=True), "preempted"),
        (Observed(job=JobState("ended", reason="cancelled"), saved={"cause": "preempted"}), "preempted"),
        (Observed(Event("node_lost", "silent", "n2")), "node_failure"),
        (Observed(stop={"cause": "killed", "message": "given up"}), "killed"),
    ],
)
def test_what_little_was_seen_still_gives_a_cause(observed, cause):
    assert diagnose(observed)["cause"] == cause
