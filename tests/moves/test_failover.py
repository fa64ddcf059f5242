"""A run goes to its next cluster by itself, but never while a job of it may be alive."""

import time

import pytest

from tests.beds import eventually
from tests.lab import in_background, processes_of
from tests.moves import KEYS, await_record, history_of, local, move, named, told
from trainflow.errors import Unreachable
from trainflow.runs import retrying
from trainflow.runs.attempts import ending
from trainflow.runs.attempts.watch import Watcher
from trainflow.runs.results import checkpoints
from trainflow.runs.steps import train

LATER = {"begin": "now+1hour"}
IMPATIENT = {**KEYS, "recovery": {"grace": "1s", "queue_timeout": "2s", "restarts": 0}}


@pytest.fixture(autouse=True)
def short_blips(monkeypatch):
    for module in ("trainflow.runs.retrying", "trainflow.admin.move"):
        monkeypatch.setattr(f"{module}.BLIP_SECONDS", 2)


@pytest.fixture
def namespace(kubernetes_bed):
    with kubernetes_bed.namespace() as namespace:
        yield namespace


def hpc(lab, bed, name="hpc", slurm=None, **env):
    named(lab, name, bed.slurm(slurm=slurm or {}), bed.connection, **env)


def moves_of(record):
    return [(each.source, each.to, each.why) for each in record.moves]


def test_the_first_cluster_that_answers_and_takes_the_job_gets_the_run(lab, slurm_bed, namespace):
    named(lab, "k8s", namespace.cluster(), namespace.connection)
    hpc(lab, slurm_bed, slurm={"partition": "absent"})
    local(lab, "desk", LAST=1)

    with namespace.cut_off():
        record = lab.train(cluster=["k8s", "hpc", "desk"], **KEYS)
        with pytest.raises(Unreachable, match=r"(?s)k8s does not take .*\nhpc does not take .* invalid partition"):
            lab.stage(cluster=["k8s", "hpc"], **KEYS)

    assert told(record) == [("desk", "completed")]
    assert moves_of(record) == [("k8s", "desk", "unreachable"), ("hpc", "desk", "refused")]


@pytest.mark.soak
def test_a_slurm_whose_controller_is_down_is_passed_over(lab, breakable):
    hpc(lab, breakable), local(lab, "desk", LAST=1)
    run = lab.stage(cluster=["hpc", "desk"], **KEYS)
    breakable.on("login", "scontrol", "shutdown", "slurmctld")

    assert told(lab.drive(run)) == [("desk", "completed")]


@pytest.mark.soak
def test_a_cluster_that_is_lost_while_data_is_staged_is_left(lab, namespace, monkeypatch):
    named(lab, "k8s", namespace.cluster(), namespace.connection), local(lab, "desk", LAST=1)
    lab.write("words.txt", "words")
    monkeypatch.setattr(retrying, "STAGING_SECONDS", 1)
    monkeypatch.setattr("trainflow.runs.steps.package.STAGING_SECONDS", 1)
    monkeypatch.setattr("tests.lab.prepare", lambda *_: None)

    with namespace.cut_off():
        keys = {**KEYS, "command": "cat {{ data.words }}; python3 train.py", "data": {"words": "../../words.txt"}}
        record = lab.train(cluster=["k8s", "desk"], **keys)

    assert (told(record), lab.output(rank=0)[:5]) == ([("desk", "completed")], "words")


@pytest.mark.parametrize("stages", [{}, {"preprocess": {"place": "echo $WHERE > {{ output_dir }}/name"}}])
def test_a_job_that_stays_queued_is_cancelled_and_the_run_moves(lab, slurm_bed, stages):
    hpc(lab, slurm_bed, slurm=LATER), local(lab, "desk", LAST=1)

    record = lab.train(cluster=["hpc", "desk"], **IMPATIENT, **stages)

    assert (record.state, moves_of(record)) == ("succeeded", [("hpc", "desk", "queued")])
    assert told(record) == [*([] if stages else [("hpc", "moved")]), ("desk", "completed")]
    assert slurm_bed.ssh("squeue -h") == ""


@pytest.mark.soak
def test_a_run_keeps_its_place_in_the_last_queue_and_when_no_other_cluster_takes_it(lab, slurm_bed):
    hpc(lab, slurm_bed, "first", LATER), hpc(lab, slurm_bed, "second", LATER, LAST=1)
    lab.cluster({"type": "local", "root": "/proc/none"}, name="broken")
    run, ended = lab.start(cluster=["first", "second", "broken"], **IMPATIENT)

    job = await_record(run, lambda record: record.failed_move).live_job
    time.sleep(3)
    slurm_bed.ssh(f"scontrol update job={job} StartTime=now")

    assert told(ended.result(90)) == [("first", "moved"), ("second", "completed")]


def test_a_relaunch_that_is_refused_takes_the_checkpoint_along(lab, breakable):
    hpc(lab, breakable, slurm={"partition": "low"}, ENOUGH=2, STATUS=1), local(lab, "desk", LAST=3)
    run = lab.stage(cluster=["hpc", "desk"], **{**KEYS, "recovery": {"in_place": False}})
    Watcher(train.advance(run, train.take_over(run, 0)), lab.credentials).wait()
    breakable.on("login", "scontrol", "update", "partition=low", "AllowGroups=root")

    record = lab.drive(run)

    assert told(record) == [("hpc", "program_error"), ("hpc", "cannot_start"), ("desk", "completed")]
    assert (record.state, record.error, history_of(record)) == ("succeeded", None, ["hpc", "hpc", "desk"])


def test_a_run_that_every_cluster_refuses_fails_with_each_reason(lab, slurm_bed):
    hpc(lab, slurm_bed)
    lab.cluster({"type": "local", "root": "/proc/none"}, name="broken")

    record = lab.train(cluster=["hpc", "broken"], **KEYS, resources={"memory": "900Ti"})

    assert record.state == "failed"
    assert "Slurm refused the job" in record.error
    assert "broken does not take the run: on this machine: cannot write under /proc/none" in record.error


@pytest.mark.soak
def test_a_limit_on_submitted_jobs_sends_the_run_on_at_once(lab, main_slurm_bed):
    with type(main_slurm_bed).temporary("limited", ACCOUNTING="1", ENFORCE="limits") as bed:
        bed.open_account()
        bed.limit_submitted_jobs(0)
        hpc(lab, bed), local(lab, "desk", LAST=1)

        assert moves_of(lab.train(cluster=["hpc", "desk"], **KEYS)) == [("hpc", "desk", "full")]


@pytest.mark.long
@pytest.mark.soak
def test_a_job_that_cannot_be_seen_holds_its_run_until_a_person_decides_and_is_never_trusted_again(lab, namespace):
    named(lab, "k8s", namespace.cluster(), namespace.connection), local(lab, "desk")
    keys = {**IMPATIENT, "checkpoints": {"pattern": "step-{step}", "collect_every": "1s"}}
    run, ended = lab.start(cluster=["k8s", "desk"], **keys)
    await_record(run, lambda record: record.checkpoint)

    with namespace.cut_off():
        record = await_record(run, lambda record: record.waiting)
        assert f"trainflow move {run.id} desk" in record.waiting.reason
        assert (told(record), record.move) == ([("k8s", None)], None)
        stored = record.checkpoint.step
        assert f"goes on at desk from step-{stored}, the newest in the store" in move(lab, run, "desk")
        await_record(run, lambda record: record.cluster == "desk")
        lab.await_output(f"on desk step {stored + 1} ")
        assert max(int(path.name[5:]) for path in namespace.volume.glob("runs/*/output/step-*")) > stored + 20

    await_record(run, lambda record: record.attempts[0].abandoned == "gone")
    eventually(lambda: not [job for job in namespace.objects("jobs") if run.id in job["metadata"]["name"]])
    move(lab, run, "k8s")
    await_record(run, lambda record: record.checkpoint and history_of(record)[-1] == "k8s" and len(record.attempts) > 2)
    lab.cli("cancel", "model")
    history = history_of(ended.result(90))

    assert history[stored] == "desk"
    assert sorted(set(history[stored:]), key=history[stored:].index) == ["desk", "k8s"]
    assert "on k8s step 1 " in run.store.read(f"{run.path}/logs/attempt-1-abandoned/output.log").decode()
    assert "and with it" in lab.cli("gc", "k8s").stdout
    assert not [*namespace.volume.glob("runs/*"), *processes_of(run.id)]


@pytest.mark.soak
def test_a_run_ends_while_the_cluster_that_it_abandoned_is_silent_and_gc_stops_that_job(lab, namespace):
    named(lab, "k8s", namespace.cluster(), namespace.connection), local(lab, "desk", ENOUGH=1)
    run = lab.stage(cluster=["k8s", "desk"], **KEYS)
    train.advance(run, train.take_over(run, 0))
    lab.await_output("on k8s step 1", run)

    with namespace.cut_off():
        assert "goes on at desk from the beginning" in move(lab, run, "desk")
        record = in_background(lambda: lab.drive(run)).result(120)

    assert (record.state, history_of(record)) == ("succeeded", ["desk"])
    assert "may still be running on k8s" in record.warnings[0]
    assert processes_of(run.id)
    lab.cli("gc", "k8s")
    assert (processes_of(run.id), run.read().warnings) == ([], [])


@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.soak
def test_a_silent_cluster_is_left_between_attempts_only_if_the_store_has_the_newest_checkpoint(
    lab, namespace, is_stored
):
    named(lab, "k8s", namespace.cluster(), namespace.connection, ENOUGH=2, STATUS=1), local(lab, "desk", LAST=3)
    run = lab.stage(cluster=["k8s", "desk"], **{**KEYS, "recovery": {"in_place": False}})
    Watcher(train.advance(run, owner := train.take_over(run, 0)), lab.credentials).wait()
    last = ending.conclude(run, run.read().unfinished, owner).attempts[-1]
    if is_stored:
        inventory = checkpoints.take_inventory(run, last)
        checkpoints.store(run, inventory, inventory.complete)

    with namespace.cut_off():
        ended = in_background(lambda: lab.drive(run))
        if not is_stored:
            assert "checkpoint is only on k8s" in await_record(run, lambda record: record.waiting).waiting.reason
            move(lab, run, "desk")
        record = ended.result(120)

    assert history_of(record) == (["k8s", "k8s", "desk"] if is_stored else ["desk"] * 3)
