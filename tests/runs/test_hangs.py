"""A job that hangs is noticed, and the rank that holds it up is named."""

import signal
import sys
from pathlib import Path

import pytest

from tests.beds import WITH_THIS_PYTHON
from tests.lab import BIN, rank_processes, targets_in_ci
from trainflow.agent import processes
from trainflow.agent.job.stacks import main_thread_in

LOSS = {"loss": r"step (?P<step>\d+) loss (\S+)"}
ONE_RANK_HANGS = """
    import signal
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])
    import os, threading, time, torch, torch.distributed as dist
    def chatter():
        while signal.SIGCONT not in signal.sigpending():  # Text in the middle of a name could not be told from it.
            print("still here", flush=True), time.sleep(0.2)
    def read_a_batch():
        time.sleep(600)
    dist.init_process_group("gloo")
    threading.Thread(target=chatter, daemon=True).start()
    for step in range(5):
        if (step, dist.get_rank()) == (3, 1):
            read_a_batch()
        dist.all_reduce(torch.ones(1))
        print("step", step, "loss 1", flush=True)
"""
# Answers as PyTorch's watchdog does under NCCL, which needs GPUs. The trace is the real recorder's, of Gloo.
RECORDER_DOUBLE = """
    import os, threading, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    os.mkfifo(pipe := f"{os.environ['TORCH_NCCL_DEBUG_INFO_PIPE_FILE']}{rank}.pipe")
    def answer(descriptor):
        os.read(descriptor, 1)
        with open(f"{os.environ['TORCH_FR_DUMP_TEMP_FILE']}{rank}", "wb") as file:
            file.write(torch._C._distributed_c10d._dump_fr_trace())
    threading.Thread(target=answer, args=(os.open(pipe, os.O_RDWR),), daemon=True).start()
    work = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2 if rank else 3)]
    print("step 1 loss 1", flush=True)
    time.sleep(600)
"""


def hang(lab, stall="20s", **keys):
    (attempt,) = lab.train(metrics=LOSS, recovery={"stall_timeout": stall, "restarts": 0}, **keys).attempts
    assert attempt.cause == "stalled", attempt
    return attempt


def stored(lab, name):
    return lab.run.store.read(f"{lab.run.path}/logs/attempt-1/{name}").decode()


@targets_in_ci("slurm")
@pytest.mark.parametrize("launcher", ["ranks", pytest.param("torchrun", marks=pytest.mark.soak)])
def test_the_rank_that_is_not_in_the_collective_is_named_though_all_go_on_printing(lab, target, launcher):
    # The Python by its path, so that py-spy is not on the PATH.
    command = f"PATH=/usr/bin {sys.executable} train.py"
    setup = [WITH_THIS_PYTHON] if launcher == "torchrun" else ["PATH=/usr/bin:/bin"]
    resources = {"nodes": target, "processes_per_node": 2 // target}
    # torchrun imports torch before its ranks do, and both are silent meanwhile.
    stall = "60s" if launcher == "torchrun" else "20s"
    keys = {"command": command, "launcher": launcher, "resources": resources, "setup": setup}
    attempt = hang(lab, stall, program=ONE_RANK_HANGS, **keys)
    assert (attempt.failed_rank, attempt.failed_node) == (1, attempt.nodes[-1])
    assert "the step did not change" in attempt.message
    assert "is not waiting in a collective, but is in read_a_batch (" in attempt.message
    assert "in all_reduce" in stored(lab, "stack-0.log")


def test_a_stack_is_read_though_another_thread_printed_into_it():
    dump = """Fatal Python error: Aborted
Thread 0x00007f6a6cb116c0 (most recent call first):
  File "/a/train.py", line 5 in chatter
still hereThread 0x00007f6a9045fb80 (most recent call first):
  File "
/a/train.py", line 7 in read_a_batch
  File "/a b/logger.py", line 83still here in wrapper
  File "train.py", line 13 in \n<module>

Extension modules: numpy"""
    frames = [("/a/train.py", 7, "read_a_batch"), ("/a b/logger.py", 83, "wrapper"), ("train.py", 13, "<module>")]
    assert main_thread_in(dump) == frames


@pytest.mark.services
def test_py_spy_sees_a_rank_that_has_turned_faulthandler_off(lab):
    program = """
        import faulthandler, os, time
        faulthandler.disable()
        def usual(): time.sleep(600)
        def odd(): time.sleep(600)
        print("step 1 loss 1")
        odd() if os.environ["RANK"] == "2" else usual()
    """
    assert Path(BIN, "py-spy").exists()
    attempt = hang(lab, "3s", program=program, resources={"processes_per_node": 3})
    assert (attempt.failed_rank, "in odd (" in attempt.message) == (2, True)


@pytest.mark.soak
def test_the_flight_recorder_names_a_rank_whose_stack_is_like_the_others(lab):
    attempt = hang(lab, program=RECORDER_DOUBLE, resources={"processes_per_node": 2})
    assert (attempt.failed_rank, "has not entered the collective" in attempt.message) == (1, True)
    assert "all_reduce" in stored(lab, "recorder-0.json")


def test_a_stopped_rank_is_named_and_the_job_restarts_in_place(lab):
    command = "echo up; [ $TRAINFLOW_ATTEMPT = 2 ] || exec sleep 600"
    run, result = lab.start(command=command, resources={"processes_per_node": 2}, recovery={"stall_timeout": "3s"})
    lab.await_output("up", run, 2)
    processes.send(rank_processes(run.id, 1), signal.SIGSTOP)
    first, second = result.result(60).attempts
    assert (first.cause, first.failed_rank, second.in_job_of) == ("stalled", 1, 1)


@pytest.mark.parametrize("step", ["$i", "1"])
def test_the_step_in_a_metrics_file_is_followed(lab, step):
    command = f"""
        for i in {{1..24}}; do echo '{{"step": '{step}', "loss": 1}}' | tee -a $TRAINFLOW_OUTPUT_DIR/m; sleep .25; done
    """
    recovery = {"stall_timeout": "3s", "restarts": 0}
    record = lab.train(command=command, metrics={"loss": {"file": "m"}}, recovery=recovery)
    assert record.attempts[0].cause == ("stalled" if step == "1" else "completed")


def test_a_flood_of_output_does_not_put_off_noticing(lab):
    attempt = hang(
        lab, "2s", command="echo step 1 loss 1; while :; do seq 50; done", resources={"processes_per_node": 4}
    )
    assert attempt.times["failed"] == pytest.approx(attempt.times["stepped"], abs=1)
