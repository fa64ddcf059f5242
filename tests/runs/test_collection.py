"""What reaches the store, and when a run may call itself a success."""

import hashlib
import json
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest

from tests.beds import eventually
from tests.runs.programs import saving
from trainflow.agent.checkpoints.inventory import Inventory
from trainflow.artifacts.checkpoints import fetch
from trainflow.artifacts.download import Vanished
from trainflow.artifacts.search import search_for
from trainflow.errors import TrainflowError
from trainflow.runs.attempts import ending
from trainflow.runs.state.bookmarks import read_bookmark
from trainflow.runs.state.parts import now
from trainflow.runs.steps import collect, promote, train
from trainflow.runs.steps.prepare import open_run
from trainflow.runs.unchanged import skip_if_unchanged

STEPS = {"pattern": "step-{step}", "complete_when": "DONE"}
SAVE = 'save() { cd "$TRAINFLOW_OUTPUT_DIR"; mkdir -p step-$1; cd step-$1; echo "weights $1" >w; touch DONE; }\n'


def test_the_newest_complete_checkpoints_outputs_logs_and_metrics_reach_the_store(lab, store):
    command = (
        SAVE
        + """
        save 9; save 10; save 200; rm DONE; save 300; cd ..
        mkdir eval; echo 1 >eval/a.json; echo 2 >eval/b.txt
        echo 'loss = 3.5,'; echo 'loss = 1.25'
        printf '{"step": 5, "top1": 0.5}\\n{"step": 9, "top1": 0.75}\\n{"st' >m.jsonl
    """
    )
    metrics = {"loss": r"loss = (\S+)", "top1": {"file": "m.jsonl"}}
    record = lab.train(
        command=command, checkpoints={**STEPS, "keep": 2}, outputs="eval/*.json", metrics=metrics, store=store
    )
    kept, path = lab.run.store, lab.run.path

    assert (record.state, record.checkpoint.step, record.metrics) == ("succeeded", 300, {"loss": 1.25, "top1": 0.75})
    assert [name.split("-")[1] for name in kept.names(f"{path}/checkpoints")] == ["10", "300"]
    weights = kept.read(f"{record.checkpoint.path}/w".removeprefix(f"{kept.base}/"))
    assert (weights, record.checkpoint.files["w"]) == (b"weights 300\n", hashlib.sha256(weights).hexdigest())
    assert kept.names(f"{path}/outputs/eval") == ["a.json"]
    assert kept.read(f"{path}/files/output_dir/eval/b.txt") == b"2\n"
    assert b"loss = 1.25" in kept.read(f"{path}/logs/attempt-1/rank-0.log")
    assert json.loads(kept.read(f"{path}/metrics.jsonl").splitlines()[-1]) == {
        "format": 1,
        "metric": "top1",
        "step": 9,
        "value": 0.75,
    }
    assert read_bookmark(kept, "model", "latest")["run_id"] == record.run_id


def test_updates_at_the_same_moment_are_all_kept(lab, store):
    run = lab.stage(command="true", store=store)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda index: run.update(lambda record: record.outputs.update({str(index): ""})), range(18)))
    assert len(run.read().outputs) == 18


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("true", "have the program save to {{ output_dir }}"),
        ('echo PK >"$TRAINFLOW_OUTPUT_DIR/step-1.pt"', "step-1.pt is cut short"),
        ('echo 1 >"$TRAINFLOW_OUTPUT_DIR/model.pkl"', "It holds model.pkl; describe your layout"),
    ],
)
def test_exit_zero_without_a_complete_checkpoint_is_a_failure(lab, command, said):
    record = lab.train(command=command, checkpoints="auto")
    assert (record.state, record.checkpoint, record.attempts[0].cause) == ("failed", None, "completed")
    assert said in record.error
    assert read_bookmark(lab.run.store, "model", "latest") is None


def test_a_checkpoint_from_before_the_run_does_not_count(lab):
    old = lab.write("kept/step-1/DONE", "").parent.parent
    os.utime(old / "step-1/DONE", (1e9, 1e9))
    record = lab.train(command="true", checkpoints={**STEPS, "path": str(old)})
    assert (record.state, "there is no complete checkpoint" in record.error) == ("failed", True)


def test_what_a_failed_run_saved_is_collected_and_the_run_stays_failed(lab):
    record = lab.train(command=SAVE + "save 5; exit 1", checkpoints=STEPS, recovery={"restarts": 0})
    assert (record.state, record.checkpoint.step, record.collected) == ("failed", 5, True)


def test_checkpoints_come_home_during_training_and_are_pruned_only_after_a_newer_one(lab):
    gate = lab.folder / "go"
    command = SAVE + f"save 1; until [ -e {gate} ]; do sleep .1; done; rm -r ../step-1; save 2; rm DONE; exit 1"
    run, result = lab.start(command=command, checkpoints={**STEPS, "collect_every": "1s"}, recovery={"restarts": 0})

    assert eventually(lambda: run.read().checkpoint).step == 1
    assert run.read().state == "running"
    gate.touch()
    assert Path(result.result(60).checkpoint.path, "w").read_text() == "weights 1\n"


def test_a_copy_that_the_program_spoils_is_thrown_away(lab):
    run = lab.stage(command="true", checkpoints="auto")
    (output := Path(run.workspace().folder.output)).mkdir()
    with zipfile.ZipFile(output / "last.pt", "w") as archive:
        archive.writestr("data", "good")
    inventory = Inventory(run.workspace().backend.remotes(), run.workspace().folder, search_for(run.config.model))
    (output / "last.pt").write_bytes(b"PK half")

    with pytest.raises(Vanished):
        fetch(inventory, inventory.complete[0], run.store, run.checkpoints, live=True)
    assert run.store.names(run.checkpoints) == []


def test_what_a_killed_collection_left_is_never_taken_for_whole(lab):
    run = lab.stage(command=SAVE + "save 3", checkpoints=STEPS)
    run.store.write(f"{run.checkpoints}/.step-3-00000000.tmp/step-3/w", b"weig")
    record = lab.drive(run)
    assert run.store.names(run.checkpoints) == [record.checkpoint.label]
    assert Path(record.checkpoint.path, "w").read_text() == "weights 3\n"


def test_a_record_from_a_newer_release_is_not_guessed_at(lab):
    run = lab.stage(command="true")
    run.store.write(f"{run.path}/run.json", b'{"format": 99}')
    with pytest.raises(TrainflowError, match="written by a newer trainflow"):
        run.read()


def scored(lab, score, **keys):
    metrics = {"loss": {"pattern": r"loss (\S+)", "goal": "min"}}
    keys = {"command": SAVE + "save 1; echo {{ params.say }}", "promote": {"metric": "loss", "threshold": 5}, **keys}
    lab.train(given={"say": score}, params={"say": ""}, checkpoints=STEPS, metrics=metrics, **keys)
    return lab.run


def test_only_a_better_model_that_passes_the_threshold_is_promoted(lab):
    objections = [
        promote.promote(scored(lab, say)) for say in ("loss 7", "nothing", "loss nan", "loss 2", "loss 2", "loss 3")
    ]

    assert [objection and objection.partition(" of run")[0] for objection in objections] == [
        "loss is 7, which does not pass the threshold of 5",
        "loss is missing",
        "the run's state is failed",
        None,
        "loss is 2, no better than the 2",
        "loss is 3, no better than the 2",
    ]
    assert [read_bookmark(lab.run.store, "model", name)["metrics"]["loss"] for name in ("best", "latest")] == [2, 3]


def test_of_runs_promoted_at_once_the_best_wins(lab, store):
    runs = [scored(lab, f"loss {value}", store=store) for value in (3, 1, 4, 2)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(promote.promote, runs))
    assert read_bookmark(runs[0].store, "model", "best")["run_id"] == runs[1].id


def test_a_warm_start_and_another_model_get_the_checkpoint_even_on_another_cluster(lab, store):
    assert lab.train(command='test -z "$TRAINFLOW_START_FROM"', start_from="best", store=store).state == "succeeded"
    promote.promote(best := scored(lab, "loss 1", store=store))
    lab.cluster({"type": "local"}, name="second")

    for which in ("best", "latest", best.id):
        lab.train(command='cat "$TRAINFLOW_START_FROM/w" {{ start_from }}/w; exit 1', start_from=which, store=store)
        assert lab.output(rank=0) == "weights 1\n" * 2
    lab.train("student", command="cat {{ data.teacher }}/w", data={"teacher": {"model": "model"}})
    assert lab.output(rank=0) == "weights 1\n"
    with pytest.raises(TrainflowError, match=r"'\.\./x' is not a run of model"):
        lab.stage(given={"start_from": "../x"})


def test_a_stored_checkpoint_that_has_rotted_is_not_used(lab):
    Path(scored(lab, "loss 1").read().checkpoint.path, "w").write_text("rotten")
    with pytest.raises(TrainflowError, match="is damaged: its SHA-256 is"):
        lab.stage(command="true", start_from="latest")


def test_a_run_is_skipped_only_if_code_data_and_params_are_unchanged(lab):
    lab.write("data.txt", "one")
    lab.train(program="pass", data={"d": "../../data.txt"}, params={"n": 1})

    assert skip_if_unchanged(same := lab.stage())
    assert collect.collect(same).state == "skipped"
    assert not skip_if_unchanged(lab.stage(given={"n": 2}))
    for name, changed, original in (("data.txt", "two", "one"), ("code/model/train.py", "pass  # edited", "pass")):
        lab.write(name, changed)
        assert not skip_if_unchanged(lab.stage())
        lab.write(name, original)


@pytest.mark.parametrize(
    ("written", "stored"),
    [
        (["model.pt", "optimizer.pt"], [["model.pt", "optimizer.pt"]]),
        (["step-1.pt", "step-2.pt", "best.pt"], [["step-2.pt"], ["best.pt"]]),
        (["step-1/model.pt", "step-1/args.json", "step-1/optim.pt", "step-2/model.pt"], [["model.pt"]]),
        (["lora_rank8.pt"], [["lora_rank8.pt"]]),
        (["step-1/model.pt", "step-1/faiss.index"], [["faiss.index", "model.pt"]]),
    ],
)
def test_the_weights_are_always_among_what_a_successful_run_stores(lab, written, stored):
    record = lab.train(program=saving(*written), checkpoints="auto")
    assert ([list(each.files) for each in record.checkpoints], record.warnings) == (stored, [])


@pytest.mark.parametrize(
    ("written", "then", "checkpoints"),
    [
        (["model_1.pt", "optim_1.pt", "model_2.pt"], "", "auto"),
        (["step-1/model.pt", "step-1/optim.pt", "step-2/model.pt"], "", "auto"),
        (["s-1.bin", "s-2.bin"], "os.truncate('s-2.bin', 30); ", {"pattern": "s-{step}.bin"}),
    ],
)
def test_a_step_that_was_half_saved_when_the_program_died_is_passed_over(lab, written, then, checkpoints):
    program = saving(*written, then=f"{then}os.kill(os.getpid(), 9)")
    assert lab.train(program=program, checkpoints=checkpoints, recovery={"restarts": 0}).checkpoint.step == 1


def test_strange_files_block_nothing(lab):
    then = "open('test.pt', 'w').write('Bom dia'); os.mkfifo('pipe'); os.symlink('loop', 'loop'); os.mkdir('m.jsonl')"
    record = lab.train(
        program=saving("step-1.pt", "step-9.pt", then=then), checkpoints="auto", metrics={"m": {"file": "m.jsonl"}}
    )
    assert (record.state, record.checkpoint.step, list(record.files)) == ("succeeded", 9, ["output_dir/test.pt"])


def test_an_unnumbered_checkpoint_is_brought_home_unasked(lab):
    run = lab.stage(program=saving("last.pt", then="print('saved'); time.sleep(600)"), checkpoints="auto")
    train.advance(run, owner := train.take_over(run, 0))
    lab.await_output("saved", run)
    run.set(checkpoints_sought_at=now() - timedelta(minutes=2))
    train.advance(run, owner)
    assert run.read().checkpoint.name == "last.pt"
    ending.cancel(run)


def test_a_run_whose_layout_was_unknown_is_collected_once_the_file_describes_it(lab):
    keys = {"command": "echo w >{{ output_dir }}/weights.pkl"}
    assert lab.train(**keys, checkpoints="auto").state == "failed"
    config = lab.project.model(lab.model(**keys, checkpoints={"pattern": "*.pkl"})).resolve({}, lab.run.config.run)
    record = lab.drive(open_run(config, lab.credentials, {}), generation=1)
    assert (record.state, len(record.attempts), record.checkpoint.name) == ("succeeded", 1, "weights.pkl")


def test_a_slow_collection_does_not_overwrite_a_run_that_was_started_again(lab, monkeypatch):
    run = lab.stage(command="false")
    monkeypatch.setattr(collect, "collect_outputs", lambda *_: train.take_over(run, 1))
    with pytest.raises(TrainflowError, match="started again meanwhile"):
        lab.drive(run)
    assert (run.read().state, run.read().collected) == ("running", False)


def test_a_damaged_record_does_not_hide_the_others(lab):
    good, bad = lab.train(command="true"), lab.train(command="true")
    Path(bad.directory, "run.json").write_text('{"format": 1}')
    done = lab.cli("runs")
    assert (good.run_id in done.stdout, "is damaged" in done.stderr) == (True, True)
