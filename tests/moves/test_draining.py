"""`trainflow move` on a healthy run."""

import json
import os

import pytest

from tests.lab import in_background, processes_of
from tests.moves import KEYS, await_record, history_of, local, move, told
from trainflow.errors import TrainflowError
from trainflow.report import run_page
from trainflow.runs.results import checkpoints
from trainflow.runs.results.metrics import read_curves
from trainflow.runs.steps import train

METRICS = {"stepped": r"step (?P<step>\d+) loss (\S+)", "counted": r"loss (\S+)"}


def test_a_run_goes_on_from_its_checkpoint_with_its_files_and_curves(lab):
    local(lab, "old"), local(lab, "new", ENOUGH=3)
    lab.write("words.txt", "some words")
    keys = {**KEYS, "data": {"words": "../../words.txt"}, "metrics": METRICS}
    run, ended = lab.start(cluster=["old", "new"], **keys)
    lab.await_output("on old step 2")

    assert "is moving from old to new" in lab.cli("move", "model", "new").stdout
    record = ended.result(60)

    assert (record.state, told(record)) == ("succeeded", [("old", "moved"), ("new", "completed")])
    history = history_of(record)
    assert history == ["old"] * len(list((lab.folder / "old").glob("runs/*/output/step-*"))) + ["new"] * 3
    assert record.data["words"].path.startswith(f"{lab.folder}/new/")
    diary = run.store.read(f"{run.path}/files/output_dir/diary.txt").decode().split()
    assert (diary[:2], diary[-3:]) == (["old"] * 2, ["new"] * 3)
    for curve in read_curves(run).values():
        assert [value for _, value in curve[:2] + curve[-1:]] == [1, 0.5, 1 / len(history)]
        assert [step for step, _ in curve] == sorted({step for step, _ in curve})
    logs = lab.cli("logs", "model")
    assert logs.stderr.split("\n")[:2] == ["==> attempt 1 on old <==", "==> attempt 2 on new <=="]
    assert "on old step 1 " in logs.stdout
    assert '<td class="tight">old</td>' in run_page(run)
    assert lab.cli("gc", "--min-age", "0").stdout.count(f"removed {run.id}") == 2
    assert not [*lab.folder.glob("*/runs/*"), *lab.folder.glob("*/trees/*")]


@pytest.mark.parametrize("shares_the_root", [False, True])
def test_a_run_can_come_back(lab, shares_the_root):
    root = local(lab, "old")["root"]
    lab.cluster(
        {**local(lab, "new"), **({"root": root} if shares_the_root else {}), "env": {"WHERE": "new"}}, name="new"
    )
    run, ended = lab.start(cluster=["old", "new"], **KEYS, env={"LAST_ATTEMPT": 3}, metrics=METRICS)
    for here, there in (("old", "new"), ("new", "old")):
        lab.await_output(f"on {here} step", count=2)
        move(lab, run, there)
        await_record(run, lambda record, there=there: record.attempts[-1].cluster == there)

    record = ended.result(60)

    history = history_of(record)
    assert told(record) == [("old", "moved"), ("new", "moved"), ("old", "completed")]
    assert (history[:2], history[-3:]) == (["old", "old"], ["new", "new", "old"])
    assert len(read_curves(run)["stepped"]) >= len(history) - 2  # A signal may come between a save and its line.


def test_a_folder_for_checkpoints_may_differ_by_cluster(lab):
    local(lab, "old"), local(lab, "new", ENOUGH=1)

    def saving_in(name):
        folder = f"{lab.folder}/{name}-saves"
        return {"checkpoints": {"path": folder}, "command": f"TRAINFLOW_OUTPUT_DIR={folder} python3 train.py"}

    run, ended = lab.start(cluster=["old", "new"], **KEYS, overrides={name: saving_in(name) for name in ("old", "new")})
    lab.await_output("on old step 2")
    move(lab, run, "new")

    assert ended.result(60).attempts[1].resumed_from.startswith(f"{lab.folder}/new-saves/step-")
    assert history_of(run.read())[-2:] == ["old", "new"]


def test_a_run_whose_data_has_changed_stays_where_it_is(lab):
    local(lab, "old", LAST_ATTEMPT=2), local(lab, "new")
    lab.write("words.txt", "as it began")
    run, ended = lab.start(cluster=["old", "new"], **KEYS, data={"words": "../../words.txt"})
    lab.await_output("on old step 2")
    lab.write("words.txt", "other words")

    move(lab, run, "new")

    record = ended.result(60)
    assert (told(record), history_of(record)[:3]) == ([("old", "moved"), ("old", "completed")], ["old"] * 3)
    assert "data.words: its source has changed" in record.failed_move.warnings[0]


def test_a_move_that_cannot_work_leaves_the_job_alone(lab):
    local(lab, "old")
    lab.cluster({"type": "local", "root": "/proc/none"}, name="broken")
    run, ended = lab.start(
        cluster=["old", "broken"], command=f"echo up; until [ -e {lab.folder}/go ]; do sleep 1; done"
    )
    lab.await_output("up")

    assert "broken does not take the run" in lab.cli("move", "model", "broken", status=1).stderr
    assert "is on old already" in lab.cli("move", "model", "old", status=2).stderr
    assert "did you mean 'broken'" in lab.cli("move", "model", "brokn", status=2).stderr
    lab.write("go", "")
    assert told(ended.result(60)) == [("old", "completed")]
    with pytest.raises(TrainflowError, match="nothing left to do"):
        move(lab, run, "broken")


def test_steps_run_again_on_the_new_cluster_and_the_evaluation_follows(lab):
    local(lab, "old"), local(lab, "new", ENOUGH=1)
    stages = {
        "preprocess": {"place": "echo $WHERE > {{ output_dir }}/name"},
        "evaluate": "cat {{ data.place }}/name {{ checkpoint }}",
    }
    run, ended = lab.start(cluster=["old", "new"], **KEYS, **stages)
    lab.await_output("on old step 1")

    move(lab, run, "new")

    assert ended.result(90).state == "succeeded"
    assert lab.output(run.child("evaluate"), rank=0).split() == ["new", *history_of(run.read())]


@pytest.mark.parametrize("task", ["preprocess_place", "evaluate"])
def test_a_stage_that_is_running_moves_with_its_run(lab, task):
    local(lab, "old", LAST=1, NAP=600), local(lab, "new", LAST=1, NAP=0)
    slow = "echo $WHERE | tee {{ output_dir }}/name; sleep $NAP"
    stage = {"evaluate": slow} if task == "evaluate" else {"preprocess": {"place": slow}}
    run, ended = lab.start(cluster=["old", "new"], **KEYS, **stage)
    await_record(run, lambda _: run.child(task))
    lab.await_output("old", first := run.child(task))

    move(lab, run, "new")

    record = ended.result(90)
    assert (record.state, lab.output(run.child(task), rank=0)) == ("succeeded", "new\n")
    assert told(record) == [("old" if task == "evaluate" else "new", "completed")]
    assert (first.read().state, processes_of(first.id)) == ("cancelled", [])


def test_a_sweep_sends_its_running_and_its_later_trials(lab):
    local(lab, "old"), local(lab, "new", ENOUGH=1)
    sweep = {"params": {"x": [1, 2]}, "parallel": 1}
    metrics = {"loss": {"pattern": r"loss (\S+)", "goal": "min"}}
    run = lab.stage_sweep(cluster=["old", "new"], **KEYS, params={"x": 0}, sweep=sweep, metrics=metrics)
    ended = in_background(lambda: lab.drive_sweep(run))
    await_record(run, lambda _: run.child("trial-1"))
    lab.await_output("on old step 1", run.child("trial-1"))

    move(lab, run, "new")

    assert ended.result(90).state == "succeeded"
    trials = [told(trial.read()) for trial in run.opened_children()]
    assert trials == [[("old", "moved"), ("new", "completed")], [("new", "completed")]]


def test_what_is_too_large_to_carry_can_be_fetched_from_the_cluster_that_was_left(lab):
    local(lab, "old", SIZE=5000), local(lab, "new", ENOUGH=1, SIZE=0)
    setup = "[ $SIZE = 0 ] || head -c $SIZE /dev/zero > {{ output_dir }}/large.bin"
    run, ended = lab.start(cluster=["old", "new"], **KEYS, setup=setup, collect={"max_size": "1Ki"})
    lab.await_output("on old step 1")
    move(lab, run, "new")

    assert ended.result(60).warnings[0].startswith("on old, not collected")
    assert "the store lacks output_dir/large.bin" in lab.cli("gc", "old").stdout
    record = json.loads(lab.cli("collect", "model", "--all", "--json").stdout)
    assert (os.path.getsize(f"{record['directory']}/files/output_dir/large.bin"), record["warnings"]) == (5000, [])


def test_the_last_save_counts_where_both_clusters_see_one_folder_for_checkpoints(lab):
    local(lab, "old"), local(lab, "new")
    last = f"{lab.folder}/saves/last"
    command = (
        f"if [ $WHERE = new ]; then cat {last}; echo done > {last}; exit; fi\n"
        f"trap 'echo newest > {last}; exit' TERM; echo older > {last}; echo up; sleep 600 & wait"
    )
    run = lab.run = lab.stage(
        cluster=["old", "new"], command=command, checkpoints={"path": f"{lab.folder}/saves", "pattern": "last"}
    )
    train.advance(run, train.take_over(run, 0))
    lab.await_output("up")
    inventory = checkpoints.take_inventory(run, run.read().unfinished)
    checkpoints.store(run, inventory, inventory.complete)

    move(lab, run, "new")

    assert (lab.drive(run).state, lab.output(rank=0).split()[-1]) == ("succeeded", "newest")


def test_a_failed_run_that_was_cleaned_up_moves_with_what_the_store_has(lab):
    local(lab, "old", STATUS=1), local(lab, "new", STATUS=0)
    command = "cd {{ output_dir }}; echo $WHERE >> table.csv; exit $STATUS"
    assert lab.train(cluster=["old", "new"], command=command, outputs=["table.csv"]).state == "failed"
    assert f"removed {lab.run.id}" in lab.cli("gc", "old").stdout

    assert "moves when you clear" in move(lab, lab.run, "new")

    assert lab.drive(lab.run, generation=1).state == "succeeded"
    assert lab.run.store.read(f"{lab.run.path}/outputs/table.csv") == b"old\nnew\n"


def test_a_move_can_be_called_off(lab):
    local(lab, "old", LAST_ATTEMPT=2), local(lab, "new")
    run = lab.run = lab.stage(cluster=["old", "new"], **KEYS)
    train.advance(run, train.take_over(run, 0))
    lab.await_output("on old step 1")

    move(lab, run, "new")
    assert "goes on at old" in move(lab, run, "old")

    assert told(lab.drive(run)) == [("old", "moved"), ("old", "completed")]
