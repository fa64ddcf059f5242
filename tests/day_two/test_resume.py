"""A new run that goes on from an earlier one's checkpoint."""

from pathlib import Path

import pytest

from tests.day_two import COUNTING, contents_of, edit_code, scored, words_in
from tests.lab import in_background, targets_in_ci
from tests.runs.programs import saving
from trainflow.agent import files
from trainflow.errors import ConfigError, TrainflowError
from trainflow.runs.attempts import ending
from trainflow.runs.results.metrics import read_curves
from trainflow.runs.steps import collect, promote


def test_a_failed_run_goes_on_with_todays_code_and_its_curves_and_files_continue(lab, store):
    failed = lab.train(given={"dies_at": 3, "steps": 5}, store=store, **COUNTING)
    earlier, before = lab.run, contents_of(lab.run)
    files.remove(earlier.workspace().folder.path)
    edit_code(lab)

    record = lab.again("resume", failed, dies_at=0)

    assert (failed.state, record.state, record.resume_of, record.warnings) == ("failed", "succeeded", failed.run_id, [])
    assert words_in(lab, record.result) == ["old", "old", "new", "new", "new"]
    assert record.attempts[0].resumed_from == f"{lab.run.workspace().folder.output}/step-2"
    assert lab.run.store.read(f"{lab.run.path}/files/output_dir/diary.txt").split() == [b"old"] * 2 + [b"new"] * 3
    assert read_curves(lab.run) == {"loss": [(n, 1 / n) for n in range(1, 6)], "tick": [(n, n) for n in range(1, 6)]}
    assert contents_of(earlier) == before


@targets_in_ci("ssh")
def test_it_goes_on_on_another_cluster_and_can_be_resumed_in_turn(lab, target):
    first = lab.train(given={"cluster": "local", "steps": 2}, **COUNTING)
    second = lab.again("resume", first, cluster=lab.default_cluster, nodes=target, steps=3)
    third = lab.again("resume", second, steps=4)

    assert (third.error, third.cluster, len(third.attempts[0].nodes)) == (None, lab.default_cluster, target)
    assert [step for step, _ in read_curves(lab.run)["loss"]] == [1, 2, 3, 4]
    assert [record.result.step for record in (first, second, third)] == [2, 3, 4]


def test_chosen_values_stay_and_those_left_at_their_defaults_follow_the_file(lab):
    params = {"steps": 4, "dies_at": 0, "rate": 0.1, "decay": 0.1, "gone": 1}
    first = lab.train(given={"steps": 2, "decay": 0.1, "gone": 2, "--": ["x y"]}, **COUNTING | {"params": params})
    lab.cluster({"type": "local"}, name="second")
    lab.model(**COUNTING | {"params": {"steps": 9, "dies_at": 0, "rate": 0.5, "decay": 0.5, "added": True}})

    record = lab.again("resume", first)

    assert record.params == {"steps": 2, "dies_at": 0, "rate": 0.5, "decay": 0.1, "added": True}
    assert (record.arguments, record.cluster) == (["x y"], "second")
    assert (record.state, record.result.step, record.metrics) == ("succeeded", 2, first.metrics)
    assert record.result.path.startswith(record.directory)
    assert f"it saved nothing newer than step-2 of run {first.run_id}" in record.warnings[0]


def test_a_program_finds_its_best_model_and_what_it_wrote_beside_its_code(lab):
    then = """
        os.chdir(workdir)
        found = [name for name in ("saves/best.pt", "saves/last.pt", "notes.txt") if os.path.exists(name)]
        print("found", *found, open("settings.txt").read())
        if not found:
            save("saves/best.pt", "the best")
            os.system("echo x > notes.txt; echo changed > settings.txt")
        save("saves/last.pt", str(len(found)))
    """
    lab.write("code/model/settings.txt", "first")
    first = lab.train(program=saving(then=then), checkpoints={"path": "saves"})
    lab.write("code/model/settings.txt", "second")

    record = lab.again("resume", first)

    assert lab.output(rank=0) == "found saves/best.pt saves/last.pt notes.txt second\n"
    assert (record.result.name, record.result.files) == ("best.pt", first.result.files)
    assert (record.checkpoint.name, record.checkpoint.files != first.checkpoint.files) == ("last.pt", True)
    assert Path(record.result.path).is_relative_to(record.directory)


def test_a_restart_before_its_first_save_starts_from_the_inherited_checkpoint_too(lab):
    first = lab.train(given={"steps": 2}, **COUNTING)
    command = f'[ "$TRAINFLOW_ATTEMPT" = 2 ] && {COUNTING["command"]}'
    lab.model(**COUNTING | {"command": command, "recovery": {"restarts": 1}})

    record = lab.again("resume", first, steps=3)

    assert [Path(each.resumed_from).name for each in record.attempts] == ["step-2", "step-2"]
    assert (record.error, len(words_in(lab, record.result))) == (None, 3)


def test_it_keeps_the_base_model_that_it_began_with_and_warns_of_changed_data(lab, caplog):
    base = scored(lab, 2, "base")
    lab.write("data.txt", "one")
    first = lab.train(data={"base": {"model": "base"}, "text": "../../data.txt"}, **COUNTING)
    scored(lab, 1, "base")
    lab.write("data.txt", "two")

    record = lab.again("resume", first, steps=5)

    assert (record.error, record.inputs["base"].run_id) == (None, base.id)
    assert f"data.text has changed since run {first.run_id}" in caplog.text


@pytest.mark.parametrize("metric", [{"pattern": r"acc (\S+)"}, {"file": "results.json"}], ids=["log", "file"])
def test_new_weights_get_neither_the_score_nor_unremarked_the_outputs_of_the_old(lab, metric):
    keys = {
        "checkpoints": {"pattern": "step-{step}"},
        "outputs": "*.txt",
        "metrics": {"acc": {**metric, "goal": "max"}},
    }
    start = "cd {{ output_dir }}; echo same > again.txt; "
    measures = """echo 1 | tee step-1 export.txt; echo acc 0.9; echo '{"acc": 0.9}' > results.json"""
    first = lab.train(command=start + measures, promote="acc", **keys)
    lab.model(command=start + "echo 2 > step-2", promote="acc", **keys)

    record = lab.again("resume", first)

    assert (first.metrics, record.result.step, promote.promote(lab.run)) == ({"acc": 0.9}, 2, "acc is missing")
    assert [warning.partition(";")[0] for warning in record.warnings] == [
        f"metric acc has no value, since only run {first.run_id} reported it",
        f"it did not write these outputs, which are still those of run {first.run_id}: export.txt",
    ]


def test_a_damaged_checkpoint_is_not_resumed_from(lab):
    first = lab.train(**COUNTING)
    Path(first.checkpoint.path).write_text("rotten")
    with pytest.raises(TrainflowError, match="is damaged: its SHA-256 is"):
        lab.drive_training(lab.stage(given={"--resume": first.run_id}))


def test_what_cannot_be_resumed_is_refused_with_the_cure(lab):
    def refusal(run_id, name="model"):
        with pytest.raises(ConfigError) as error:
            lab.stage(name, {"--resume": run_id})
        return str(error.value)

    assert "has no checkpoint to go on from" in refusal(lab.train(given={"dies_at": 1}, **COUNTING).run_id)
    assert "model has no run '../x'" in refusal("../x")
    done = lab.train()
    lab.model(**COUNTING | {"checkpoints": None})
    assert "has no 'checkpoints' any more" in refusal(done.run_id)

    keys = {"checkpoints": {"pattern": "step-{step}"}, "recovery": {"grace": "1s"}}
    run = lab.stage("slow", command="echo 1 > {{ output_dir }}/step-1; echo saved; sleep 100", **keys)
    training = in_background(lambda: lab.drive_training(run))
    lab.await_output("saved", run)
    assert f"still running; wait for it, or stop it with 'trainflow cancel {run.id}'" in refusal(run.id, "slow")
    ending.cancel(run)
    assert training.exception()
    assert "not collected yet" in refusal(run.id, "slow")
    collect.collect(run)
    lab.model("slow", command="cat {{ resume_from }}", **keys)
    assert (lab.again("resume", run.read()).state, lab.output(rank=0)) == ("succeeded", "1\n")
