"""Damaged bytes, a refused login, a store that is away, a lost lease and markup in a user's text."""

import hashlib
import sys
from pathlib import Path

import pytest

from tests.beds import eventually
from tests.lab import in_background, processes_of
from trainflow.backends import close_backends
from trainflow.errors import TrainflowError
from trainflow.runs.steps import train

# Passes its input on, but changes one letter of the first "weights" that any copy of it sees.
BAD_LINK_DOUBLE = """
    import os, sys
    while data := os.read(0, 1 << 20):
        if b"weights" in data and not os.path.exists(sys.argv[1]):
            open(sys.argv[1], "w").close()
            data = data.replace(b"weights", b"weighty", 1)
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()
"""
STEPS = {"pattern": "step-{step}"}


def connect_through(lab, script):
    """Runs the shell text `script` in place of the agent that answers requests, which it can start as "$@"."""
    text = f'#!/bin/bash\nset -- {sys.executable} "$@"\n[[ " $* " == *" -c "* ]] || exec "$@"\n{script}\n'
    (python := lab.write("bin/python-double", text)).chmod(0o755)
    lab.cluster({"type": "local", "python": str(python)})


def bad_link(lab):
    return f"{sys.executable} -IS {lab.write('link.py', BAD_LINK_DOUBLE)} {lab.folder}/damaged"


def until_released(lab):
    return f"echo up; until [ -e {lab.folder}/go ]; do sleep .1; done"


def test_a_checkpoint_that_is_damaged_on_its_way_to_the_store_is_copied_again(lab):
    connect_through(lab, f'"$@" | {bad_link(lab)}')

    record = lab.train(command="printf '%s%s' wei ghts >{{ output_dir }}/step-1", checkpoints=STEPS)

    assert ((lab.folder / "damaged").exists(), record.state) == (True, "succeeded")
    assert Path(record.checkpoint.path).read_text() == "weights"
    assert record.checkpoint.files == {"step-1": hashlib.sha256(b"weights").hexdigest()}


@pytest.mark.parametrize("size", [0, 9 << 20], ids=["small", "large"])
def test_a_dataset_that_is_damaged_on_its_way_to_the_cluster_is_refused_and_not_cached(lab, size):
    connect_through(lab, f'exec "$@" < <({bad_link(lab)})')
    lab.write("d.bin", b"weights" * 2 + bytes(size))
    keys = {"command": "head -c 14 {{ data.d }}", "data": {"d": "../../d.bin"}}

    with pytest.raises(TrainflowError, match="was damaged on its way"):
        lab.stage(**keys)

    assert (lab.train(**keys).state, lab.output(rank=0)) == ("succeeded", "weightsweights\n")


def test_a_worker_whose_login_is_refused_waits_and_leaves_the_job_alone(lab, caplog):
    connect_through(lab, f'[ ! -e {lab.folder}/refused ] && exec "$@"')
    run = lab.stage(command=until_released(lab))
    job = train.advance(run, owner := train.take_over(run, 0)).job
    close_backends()
    refused = lab.write("refused", "")

    watch = in_background(lambda: train.advance(run, owner))
    eventually(lambda: "waiting for it to answer" in caplog.text or watch.done())
    refused.unlink()

    assert watch.result(90).job.id == job.id
    lab.write("go", "")
    assert [attempt.cause for attempt in lab.drive(run).attempts] == ["completed"]


@pytest.mark.parametrize("obstruct", [lambda path: path.symlink_to("unmounted"), Path.touch], ids=["link", "file"])
def test_a_store_that_cannot_take_a_checkpoint_during_training_does_not_end_the_job(lab, caplog, obstruct):
    command = "echo 1 >{{ output_dir }}/step-1; " + until_released(lab)
    run = lab.stage(command=command, checkpoints={**STEPS, "collect_every": "1s"})
    obstacle = Path(run.read().directory, "checkpoints")
    obstruct(obstacle)

    result = in_background(lambda: lab.drive(run))
    eventually(lambda: "could not collect checkpoints during training" in caplog.text or result.done())
    obstacle.unlink()
    lab.write("go", "")

    record = result.result(90)
    assert ([attempt.cause for attempt in record.attempts], record.checkpoint.step) == (["completed"], 1)


def test_ranks_stop_by_themselves_once_their_node_cannot_renew_its_lease(lab):
    run = lab.stage(command="echo up; sleep 600", recovery={"lease": "6s"})
    job = train.advance(run, train.take_over(run, 0)).job
    lab.await_output("up", run)

    Path(job.folder.heartbeat(0)).unlink()

    eventually(lambda: not processes_of(run.id), 40)
    assert "the run directory cannot be written" in Path(job.folder.exit_record(0)).read_text()


def test_markup_in_a_param_an_error_or_a_log_is_only_text_on_the_report(lab):
    record = lab.train(command="echo {{ params.note }}; exit 1", params={"note": "<b id=injected>"})
    page = Path(lab.cli("report", record.run_id, "--no-open").stdout.strip()).read_text()
    assert ("&lt;b id=injected&gt;" in page, "<b id=injected>" in page) == (True, False)
