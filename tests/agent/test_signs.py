"""Which failures are the hardware's or the network's, and whose."""

import pytest

from trainflow.agent import signs
from trainflow.agent.observations import Exit, JobState, Observed, Outcome, Sign
from trainflow.agent.policy import Rules, decide, diagnose

TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n    step()\n'


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (f"{TRACEBACK}RuntimeError: CUDA error: uncorrectable ECC error encountered", "hardware"),
        (f"{TRACEBACK}torch.AcceleratorError: CUDA error: uncorrectable NVLink error detected", "hardware"),
        ("NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus.", "hardware"),
        (f"NVRM: Xid (PCI:0000:3b:00): 48, pid=1\n{TRACEBACK}RuntimeError: CUDA error: unknown error", "hardware"),
        ("NVRM: Xid (PCI:0000:3b:00): 31, pid=1, MMU Fault", ""),
        (f"{TRACEBACK}RuntimeError: CUDA error: device-side assert triggered", ""),
        (f"warning: 1 uncorrectable ECC error last week\n{TRACEBACK}KeyError: 'label'", ""),
        (f'{TRACEBACK}    log("ECC error")\nNameError: name \'log\' is not defined', ""),
        (f"{TRACEBACK}RuntimeError: [gloo/transport/pair.cc:547] Connection closed by peer [10.0.0.2]:1", "network"),
        (f"{TRACEBACK}DistBackendError: NCCL error\nncclRemoteError: A call failed", "network"),
        (f"{TRACEBACK}ConnectionRefusedError: [Errno 111] Connection refused", ""),
        ("what(): CUDA error: uncorrectable ECC error encountered" + "\nframe #1: <unknown function>" * 30, "hardware"),
        ("[rank3]:[E] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)", "timeout"),
    ],
)  # fmt: skip
@pytest.mark.parametrize("prefix", ["", "[rank3]: "])
def test_only_the_error_that_ended_a_process_counts(text, kind, prefix):
    assert signs.read([prefix + line for line in text.split("\n")], 1, (), "n1").kind == kind


@pytest.mark.parametrize(
    ("named", "blamed"),
    [({"a": "c", "b": "c", "c": "a"}, ["c"]), ({"a": "b", "b": "a"}, []), ({"a": "b"}, [])],
)
def test_a_host_is_blamed_for_the_network_only_if_several_others_lost_it(named, blamed):
    failures = [
        Exit("rank", "rank", 0, host, rank, 1, rank, sign=Sign("network", "reset", host=host, peer=peer))
        for rank, (host, peer) in enumerate(named.items())
    ]
    found = diagnose(Observed(failures=failures))
    assert (found["cause"], list(found["blamed"])) == ("node_failure", blamed)


@pytest.mark.parametrize(("in_job_of", "verdict"), [(None, "stop"), (1, "relaunch")])
def test_an_attempt_that_had_only_the_rest_of_a_jobs_time_need_not_have_saved(in_job_of, verdict):
    observed = Observed(status={"cause": "time_limit"}, job=JobState("ended"))
    attempts = [Outcome(1, "killed", progress=True), Outcome(2, in_job_of=in_job_of)]
    assert decide(observed, attempts, Rules(3, 100)).outcome.verdict == verdict


def test_a_preemption_that_the_job_survived_does_not_excuse_a_later_error():
    job = JobState("ended", "pod 0 was evicted", "preempted")
    status = {"cause": "program_error", "survived": ["preempted"]}
    assert diagnose(Observed(status=status, job=job))["cause"] == "program_error"
