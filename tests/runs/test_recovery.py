"""Relaunching by cause, on every back end, and what owners may do to each other's jobs."""

import contextlib
import os
import re
import signal
import zipfile

import pytest

from tests.beds import eventually
from tests.lab import agent_processes, processes_of, rank_processes, targets_in_ci
from trainflow.errors import TrainflowError
from trainflow.runs.attempts import ending
from trainflow.runs.attempts.watch import Watcher
from trainflow.runs.steps import collect, train

SHARDED = {"pattern": "step-{step}", "complete_when": "done-{rank}"}
# The first attempt saves step 1, tears step 2 and then does FIRST. Later ones say what they find.
TWO_ATTEMPTS = """
    cd "$TRAINFLOW_OUTPUT_DIR"
    save() { mkdir -p step-$1; echo $1 >step-$1/shard-$RANK; touch step-$1/done-$RANK; }
    if [ "$TRAINFLOW_ATTEMPT" = 1 ]; then
        save 1; mkdir -p step-2; echo torn >step-2/shard-$RANK; echo ready
        FIRST
    fi
    echo "resuming with" $(cd "$TRAINFLOW_RESUME_FROM/.." && ls step-[12]/shard-*); save 3
"""


def start(lab, nodes, first="sleep 600", **keys):
    command = TWO_ATTEMPTS.replace("FIRST", first)
    resources = {"nodes": nodes, **keys.pop("resources", {})}
    run, result = lab.start(command=command, resources=resources, **{"checkpoints": SHARDED, **keys})
    lab.await_output("ready", run, nodes)
    return run, result


def assert_resumed(lab, result, nodes, *causes):
    record = result.result(200)
    assert record.attempts[0].cause in causes, record.attempts[0]
    assert (record.state, len(record.attempts), record.checkpoint.step) == ("succeeded", 2, 3), record.error
    every_shard = " ".join(f"step-1/shard-{rank}" for rank in range(nodes))
    assert lab.output().count(f"resuming with {every_shard}\n") == nodes
    eventually(lambda: not processes_of(record.run_id))
    return record


def start_counting(lab, caplog, **keys):
    """A job that prints numbered lines for as long as a test needs to disturb the connection to it."""
    caplog.set_level("INFO", "trainflow")
    command = 'until [ -e "$TRAINFLOW_OUTPUT_DIR/enough" ]; do echo line $((++i)); sleep .2; done; echo "$i in all"'
    run, result = lab.start(command=command, **keys)
    eventually(lambda: "[rank 0] line 2" in caplog.text)
    return run, result


def assert_no_line_lost(caplog, result, output_folder, rank=0):
    """Lets the job of `start_counting` finish, once its lines are arriving again."""
    shown = caplog.text.count("] line")
    eventually(lambda: caplog.text.count("] line") > shown + 5)
    (output_folder / "enough").touch()
    assert [attempt.cause for attempt in result.result(120).attempts] == ["completed"]
    (count,) = re.findall(rf"\[rank {rank}\] (\d+) in all", caplog.text)
    assert re.findall(rf"\[rank {rank}\] line (\d+)", caplog.text) == [str(n + 1) for n in range(int(count))]


def kill(pids):
    assert pids
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def test_a_killed_rank_resumes_from_the_newest_whole_checkpoint_with_torn_ones_aside(lab, target):
    run, result = start(lab, target)
    kill(rank_processes(run.id, target - 1))
    assert assert_resumed(lab, result, target, "killed").attempts[0].failed_rank == target - 1


def test_a_killed_first_agent_leaves_no_rank_beside_the_next_attempt(lab, target):
    run, result = start(lab, target, recovery={"lease": "8s"})
    kill(agent_processes(run.id, 0)[-1:])
    assert_resumed(lab, result, target, "killed")


@targets_in_ci("local", "ssh")
def test_a_stalled_job_is_relaunched(lab, target):
    assert_resumed(lab, start(lab, target, recovery={"stall_timeout": "4s"})[1], target, "stalled")


@targets_in_ci("local", "slurm")
def test_before_the_time_limit_the_ranks_get_their_signal_and_time_to_save(lab, target):
    first = "rm step-1/done-$RANK; trap 'sleep 1; save 1; exit 0' USR1; sleep 600 & wait"
    _, result = start(lab, target, first, resources={"time_limit": "30s"}, recovery={"signal": "USR1", "grace": "10s"})
    assert_resumed(lab, result, target, "time_limit")


def test_writing_files_or_drawing_a_progress_bar_is_not_a_stall(lab):
    command = 'for i in {1..16}; do echo >>"$TRAINFLOW_OUTPUT_DIR/x"; sleep .25; done'
    command += '; for i in {1..16}; do printf "\\r$i"; sleep .25; done'
    assert [attempt.cause for attempt in lab.train(command=command, recovery={"stall_timeout": "3s"}).attempts] == [
        "completed"
    ]


def test_a_checkpoint_overwritten_in_place_and_torn_is_replaced_by_its_good_copy(lab):
    program = """
        import os, zipfile
        path, attempt = os.environ["TRAINFLOW_OUTPUT_DIR"] + "/last.pt", os.environ["TRAINFLOW_ATTEMPT"]
        if attempt != "1":
            print("found", zipfile.ZipFile(os.environ["TRAINFLOW_RESUME_FROM"]).read("by").decode())
        if attempt == "2":
            open(path, "wb").write(b"PK torn")
        else:
            with zipfile.ZipFile(path, "w") as archive:
                archive.writestr("by", attempt)
        if attempt != "3":
            os.kill(os.getpid(), 9)
    """
    record = lab.train(program=program, checkpoints="auto")
    assert (record.state, lab.output().count("found 1")) == ("succeeded", 2)
    assert zipfile.ZipFile(record.checkpoint.path).read("by") == b"3"


def test_an_error_is_relaunched_only_while_it_makes_progress(lab):
    command = 'cd "$TRAINFLOW_OUTPUT_DIR"; touch step-$(( TRAINFLOW_ATTEMPT < 2 ? 1 : 2 )); exit 1'
    record = lab.train(command=command, checkpoints={"pattern": "step-{step}"})
    assert [(attempt.cause, attempt.progress) for attempt in record.attempts] == [("program_error", True)] * 2 + [
        ("program_error", False)
    ]


def test_a_retry_leaves_a_failed_run_failed_and_a_clear_resumes_it(lab):
    command = 'touch "$TRAINFLOW_OUTPUT_DIR/step-1"; test -n "{{ resume_from }}"'
    run = lab.stage(command=command, checkpoints={"pattern": "step-{step}"}, recovery={"restarts": 0})

    assert [lab.drive(run, generation).state for generation in (0, 0)] == ["failed", "failed"]
    assert len(run.read().attempts) == 1
    assert [lab.drive(run, generation).state for generation in (1, 2)] == ["succeeded", "succeeded"]
    assert len(run.read().attempts) == 2


def test_a_cancel_from_an_older_owner_is_void(lab):
    run = lab.stage(command=f"echo up; until [ -e {lab.folder}/go ]; do sleep .1; done")
    old = train.advance(run, older := train.take_over(run, 0))
    new = train.advance(run, train.take_over(run, 1))

    Watcher(old, lab.credentials).cancel("cleared")

    assert new.job == old.job
    with pytest.raises(TrainflowError, match="a newer try of this task has taken over"):
        train.advance(run, older)
    lab.write("go", "")
    assert [attempt.cause for attempt in lab.drive(run, 1).attempts] == ["completed"]


def test_a_cancel_that_comes_before_the_new_owner_is_followed_by_a_new_attempt(lab):
    run = lab.stage(command='echo up; [ "$TRAINFLOW_ATTEMPT" = 2 ] || sleep 600')
    Watcher(train.advance(run, train.take_over(run, 0)), lab.credentials).cancel("cleared")
    assert [attempt.cause for attempt in lab.drive(run, 1).attempts] == ["cancelled", "completed"]


def test_ranks_that_save_and_exit_zero_when_cancelled_have_not_succeeded(lab, target):
    command = "trap 'touch $TRAINFLOW_OUTPUT_DIR/step-4-$RANK; exit 0' TERM; echo up; sleep 600 & wait"
    run, result = lab.start(command=command, checkpoints={"pattern": "step-{step}-{rank}"}, resources={"nodes": target})
    lab.await_output("up", run, target)

    ending.cancel(run)

    record = result.result(100)
    assert (record.state, [attempt.cause for attempt in record.attempts], record.checkpoint.step) == (
        "cancelled",
        ["cancelled"],
        4,
    )


def test_a_cancel_during_staging_holds_until_someone_clears_the_task(lab):
    ending.cancel(run := lab.stage(command="true"))
    assert [(record.state, len(record.attempts)) for record in (lab.drive(run, 0), lab.drive(run, 1))] == [
        ("cancelled", 0),
        ("succeeded", 1),
    ]


def test_collect_stops_the_job_of_a_retry_that_died_before_reaching_the_cluster(lab):
    run = lab.stage(command="echo up; sleep 600")
    train.advance(run, train.take_over(run, 0))
    run.set(owner="never published")
    assert collect.collect(run).state == "cancelled"
    eventually(lambda: not processes_of(run.id))


def test_exiting_zero_on_the_schedulers_warning_is_not_completing(lab):
    run, result = start(lab, 1, "trap 'exit 0' USR1; echo armed; sleep 600 & wait", resources={"time_limit": "1h"})
    lab.await_output("armed", run)
    os.kill(agent_processes(run.id, 0)[0], signal.SIGUSR1)
    assert_resumed(lab, result, 1, "time_limit")


def test_a_job_that_has_filled_the_disk_can_still_be_cancelled(lab, slurm_bed):
    slurm_bed.on("n3", "sh", "-c", "mkdir -p /srv/small && mount -t tmpfs -o size=2m,mode=777 tmpfs /srv/small")
    try:
        lab.cluster(slurm_bed.hosts(hosts=["n3"], root="/srv/small"), slurm_bed.connection)
        run = lab.stage(command="echo up; sleep 1; cat /dev/zero >{{ output_dir }}/big || sleep 600")
        train.advance(run, train.take_over(run, 0))
        eventually(lambda: slurm_bed.on("n3", "stat", "-fc", "%a", "/srv/small") == "0")
        ending.cancel(run)
        assert (collect.collect(run).state, processes_of(run.id)) == ("cancelled", [])
    finally:
        slurm_bed.on("n3", "umount", "--lazy", "/srv/small")
