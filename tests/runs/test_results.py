"""Green means the right weights: the result and its score, and what fails a run although every rank exited 0."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

from tests.runs.programs import saving
from trainflow.agent.checkpoints.saves import Save, Score
from trainflow.artifacts import checkpoints
from trainflow.runs.results.scoring import judged
from trainflow.runs.state.bookmarks import read_bookmark
from trainflow.runs.steps import collect, promote
from trainflow.spec.keys.results import Metric

LOSS = {"loss": {"pattern": r"loss (\S+)", "goal": "min"}}
TRAINER_DOUBLE = """
history = []
for step, loss in ((10, 1.4), (20, 1.15234), (30, 1.5), (40, 1.813)):
    print({"loss": "%.4g" % (9 - loss), "eval_loss": "%.4g" % loss, "eval_f1": "%.4g" % (1 / loss)})
    history.append({"step": step, "loss": 9 - loss, "eval_loss": loss, "eval_f1": 1 / loss})
    best = min(history, key=lambda line: line["eval_loss"])
    folder = os.path.abspath("checkpoint-%d" % best["step"])
    save("checkpoint-%d/pytorch_model.bin" % step, str(step))
    with open("checkpoint-%d/trainer_state.json" % step, "w") as file:
        json.dump({"best_model_checkpoint": folder, "best_metric": best["eval_loss"], "log_history": history}, file)
"""
TRAINER_METRICS = {
    "validation": {"pattern": r"'eval_loss': (\S+)", "goal": "min"},
    "loss": {"pattern": r"'loss': (\S+)"},
    "f1": {"pattern": r"'eval_f1': (\S+)"},
    "last": {"pattern": r"'eval_loss': (\S+)", "use": "last"},
}


def content(path):
    return zipfile.ZipFile(path).read("data").decode()


@pytest.mark.parametrize(
    ("ending", "state", "result"),
    [
        (
            "open('config.json', 'w').write('{}'); shutil.copyfile(folder + '/pytorch_model.bin', 'pytorch_model.bin')",
            "succeeded",
            "",
        ),
        ("open('config.json', 'w').write('{}'); save('pytorch_model.bin', '40')", "succeeded", "checkpoint-20"),
        ("sys.exit(1)", "failed", "checkpoint-20"),
    ],
    ids=["the best is loaded and saved", "the last is saved", "it fails"],
)
def test_a_trainer_doubles_best_weights_are_the_result_and_its_scores_are_theirs(lab, ending, state, result):
    program = saving(then=TRAINER_DOUBLE + ending)
    record = lab.train(program=program, checkpoints="auto", metrics=TRAINER_METRICS, recovery={"restarts": 0})

    assert (record.state, record.checkpoint.name, record.result.name) == (state, "checkpoint-40", result)
    assert content(f"{record.result.path}/pytorch_model.bin") == "20"
    assert record.metrics == pytest.approx({"validation": 1.15234, "loss": 7.84766, "f1": 1 / 1.15234, "last": 1.813})
    assert not list(Path(record.directory).rglob("checkpoint-[13]0"))
    assert state == "failed" or list(Path(record.directory).rglob("config.json"))


def test_promotion_and_dependent_models_get_the_result_and_not_the_newest(lab):
    program = saving("best.pt", "last.pt", then="print('loss 1'); print('loss 3')")
    metrics = {"loss": {**LOSS["loss"], "use": "best"}}
    record = lab.train(program=program, checkpoints="auto", metrics=metrics, promote="loss")
    promote.promote(lab.run)
    best = read_bookmark(lab.run.store, "model", "best")

    assert (record.checkpoint.name, record.warnings, best["metrics"]) == ("last.pt", [], {"loss": 1})
    assert [content(best[key]["path"]) for key in ("result", "checkpoint")] == ["best.pt"] * 2
    lab.train("student", command="basename {{ data.teacher }}", data={"teacher": {"model": "model"}})
    assert lab.output(rank=0) == "best.pt\n"


@pytest.mark.parametrize(
    ("saved", "use", "said"),
    [("best.pt", None, "is its last value"), ("last.pt", "best", "no model was saved for that")],
)
def test_a_score_that_may_not_be_the_results_gets_a_warning(lab, saved, use, said):
    program = saving(saved, then="print('loss 1'); print('loss 3')")
    (warning,) = lab.train(program=program, checkpoints="auto", metrics={"loss": {**LOSS["loss"], "use": use}}).warnings
    assert said in warning


def test_the_best_value_survives_the_thinning_of_a_long_curve(lab):
    command = "seq -f 'loss %g' 9000 -1 2; echo loss 0.5; seq -f 'loss %g' 2 9000"
    assert lab.train(command=command, metrics={"loss": {**LOSS["loss"], "use": "best"}}).metrics == {"loss": 0.5}


def test_a_frameworks_score_is_not_given_to_another_metric():
    score = Score(values={"val_loss": 0.25}, monitor="val_loss", goal="min")
    result = Save(name="a", label="a", format="torch", bytes=1, written_at=1, score=score)
    metrics = {"acc": Metric(pattern=r"val_loss=\S+ acc=(\S+)", goal="max"), "loss": Metric(pattern="(x)", goal="min")}
    curves = {"acc": [(1, 0.6), (2, 0.5)], "loss": [(1, 0.25), (2, 0.1), (3, 0.2)]}
    assert judged(metrics, curves, result) == {"acc": 0.5, "loss": 0.2}


def test_a_test_score_is_not_replaced_by_the_validation_score_that_chose_the_result():
    score = Score(values={"eval_accuracy": 0.94}, monitor="eval_accuracy", goal="max")
    result = Save(name="a", label="a", format="torch", bytes=1, written_at=1, score=score)
    metrics = {"accuracy": Metric(pattern=r"test_accuracy (\S+)", goal="max")}
    assert judged(metrics, {"accuracy": [(1, 0.9)]}, result) == {"accuracy": 0.9}


def test_a_link_called_best_names_the_result(lab):
    program = saving("step-1/model.pt", "step-2/model.pt", "step-3/model.pt", then="os.symlink('step-2', 'best')")
    record = lab.train(program=program, checkpoints="auto")
    assert (record.checkpoint.name, content(f"{record.result.path}/model.pt")) == ("step-3", "step-2/model.pt")


@pytest.mark.parametrize(
    ("pattern", "line"),
    [(r"(\S+)", "tensor(nan, device='cuda:0')"), (r"([\d.]+)", "nan"), (r"(\d\.\d{4})", "-Infinity")],
)
def test_a_goal_that_ends_as_no_number_fails_the_run_and_leaves_latest(lab, pattern, line):
    keys = {"program": saving("last.pt", then=f"print('loss 0.5000'); print('loss', {line!r})"), "checkpoints": "auto"}
    metric = {"pattern": f"loss {pattern}", "goal": "min"}

    record = lab.train(**keys, metrics={"loss": metric})

    assert (record.state, record.collected, read_bookmark(lab.run.store, "model", "latest")) == ("failed", True, None)
    assert "loss ended as NaN or infinite" in record.error
    assert lab.train(**keys, metrics={"loss": {**metric, "allow_nan": True}}).state == "succeeded"


def test_a_passing_nan_or_one_in_a_metric_without_a_goal_fails_nothing(lab):
    metrics = {**LOSS, "norm": r"norm (\S+)"}
    assert lab.train(command="echo loss nan; echo loss 1 norm inf", metrics=metrics).state == "succeeded"


def test_numbers_are_read_as_programs_print_them_and_other_matches_get_a_warning(lab):
    printed = {"a": r"\033[32m0.75\033[0m", "b": "tensor(0.5)", "c": "1,234.5", "d": "\\x272e-3\\x27,", "e": "0,5"}
    command = "printf '" + "".join(f"{name}={text}\\n" for name, text in printed.items()) + "'"
    record = lab.train(command=command, metrics={name: rf"{name}=(\S+)" for name in printed})
    assert record.metrics == {"a": 0.75, "b": 0.5, "c": 1234.5, "d": 0.002}
    assert record.warnings == ["metric e matched '0,5', which is no number and was left out"]


@pytest.mark.parametrize("torn", ["step-9.pt", "best.pt"])
def test_a_last_or_best_save_that_is_torn_after_exit_zero_fails_the_run(lab, torn):
    record = lab.train(
        program=saving("step-1.pt", "best.pt", "step-9.pt", then=f"os.truncate('{torn}', 30)"), checkpoints="auto"
    )

    assert (record.state, f"{torn} is not whole" in record.error) == ("failed", True)
    assert [content(save.path) for save in record.checkpoints] == [save.name for save in record.checkpoints]
    assert ([Path(path).name for path in record.left], read_bookmark(lab.run.store, "model", "latest")) == (
        [torn],
        None,
    )


@pytest.mark.parametrize(("meddling", "state"), [("once", "succeeded"), ("always", "failed"), ("delete", "failed")])
def test_a_newest_save_that_changes_during_the_last_collection_never_gives_way_to_an_older(
    lab, monkeypatch, meddling, state
):
    run, fetch, calls = lab.stage(program=saving("step-1.pt", "step-2.pt"), checkpoints="auto"), checkpoints.fetch, []
    newest = Path(run.workspace().folder.output, "step-2.pt")

    def meddle(*arguments):
        calls.append(arguments)
        if meddling == "delete":
            newest.unlink(missing_ok=True)
        elif meddling == "always" or len(calls) == 1:
            with zipfile.ZipFile(newest, "w") as archive:
                archive.writestr("data", "rewritten" * len(calls))
        return fetch(*arguments)

    monkeypatch.setattr(checkpoints, "fetch", meddle)
    record = lab.drive(run)

    assert record.state == state
    assert (
        "step-2.pt changed or vanished" in record.error if record.error else content(record.result.path) == "rewritten"
    )


def test_the_order_is_that_in_which_saves_appeared_whatever_their_clocks_say(lab):
    program = saving(
        then="""
        for name, skew in (("a.pt", 7200), ("c.pt", 0), ("b.pt", -7200)):
            save(name, name)
            os.utime(name, (time.time() + skew,) * 2)
            time.sleep(0.05)
        time.sleep(2)
        os.rename("a.pt", "z.pt")
        """
    )
    record = lab.train(program=program, checkpoints={"keep": 3})
    assert [content(save.path) for save in record.checkpoints] == ["a.pt", "c.pt", "b.pt"]


def test_of_saves_on_two_hosts_whose_clocks_differ_the_later_is_the_newest(lab, slurm_bed):
    lab.cluster(slurm_bed.hosts(), slurm_bed.connection)
    program = saving(
        then="""
        rank = int(os.environ["RANK"])
        time.sleep(rank)
        save(name := ("early.pt", "late.pt")[rank], name)
        os.utime(name, (time.time() + 3600 * (1 - rank),) * 2)
        open("train.txt", "w").write(str(rank))
        """
    )
    record = lab.train(program=program, checkpoints="auto", resources={"nodes": 2})

    assert (record.state, record.checkpoint.name) == ("succeeded", "late.pt")
    logs = sorted(Path(record.directory, "files/output_dir").glob("train.txt*"))
    assert {path.name: path.read_text() for path in logs} == {"train.txt": "0", "train.txt.n2": "1"}


@pytest.mark.parametrize(
    ("name", "attempts", "newest", "others"),
    [
        ("per-rank-side-files", 1, "checkpoint.pth.tar", 4),
        ("lightning-hpc-ckpt", 2, "hpc_ckpt_1.ckpt", 1),
        ("relative-checkpoint-path", 1, "checkpoint.pth.tar", 0),
    ],
)
def test_inputs_modelled_on_public_programs(lab, reference, name, attempts, newest, others):
    shutil.copytree(reference / "inputs" / name, lab.folder, dirs_exist_ok=True)
    record = lab.train("m")
    assert (record.state, len(record.attempts), record.checkpoint.name) == ("succeeded", attempts, newest)
    assert (len(record.files), (record.attempts[-1].resumed_from or newest).endswith(newest)) == (others, True)


def test_a_record_that_names_no_result_has_its_checkpoint_as_one(lab):
    record = lab.train(program=saving("last.pt"), checkpoints="auto")
    document = json.loads((path := Path(record.directory, "run.json")).read_text())
    path.write_text(json.dumps({key: value for key, value in document.items() if key != "result"}))
    assert collect.collect(lab.run).result.name == "last.pt"
