"""Curves from the files that frameworks write. tests/frameworks/test_recipes.py has the real frameworks write them."""

import json
import shutil
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.beds import eventually
from tests.lab import targets_in_ci
from trainflow.agent.curves import events, logs, tables
from trainflow.agent.protocol.replies import Source
from trainflow.agent.serve.metrics import read
from trainflow.runs.attempts import meanwhile
from trainflow.runs.results.metrics import read_curves

EVENTS = Path(__file__).parent / "events"
"""`make.py` there has PyTorch and TensorFlow write them."""
LIGHTNING = "epoch,step,train_loss,val_loss\r\n0,49,0.9,\r\n0,49,,0.8\r\n1,99,0.7,\r\n1,99,,0.6\r\n"


class Folder:
    """A run's folder on a cluster."""

    def __init__(self, path):
        self.path = path
        (path / "output").mkdir()
        (path / "run.json").touch()

    def write(self, name, content, mode="wb"):
        (path := self.path / "output" / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open(mode) as file:
            file.write(content if isinstance(content, bytes) else content.encode())
        time.sleep(0.01)

    def curves(self, patterns=None, **sources):
        wanted = {
            name: Source(**{"key": name, "file": None, "in_events": False} | each) for name, each in sources.items()
        }
        log_paths = sorted(map(str, self.path.glob("output/attempt-*")))
        found = read(str(self.path), {}, log_paths, patterns or {}, wanted if wanted or patterns else None)
        self.problems = found.problems
        return {name: curve.points for name, curve in found.by_name.items()}


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def state(*losses):
    history = [{"step": 10 * n, "epoch": n / 2, "loss": loss} for n, loss in enumerate(losses, 1)]
    return json.dumps({"global_step": 10 * len(losses), "best_metric": 0.25, "log_history": history}, indent=2)


def test_scalars_are_found_in_the_event_files_of_pytorch_and_tensorflow_and_nothing_else_is(folder):
    shutil.copytree(EVENTS, folder.path / "output/logs")

    assert folder.curves() == {
        "train/loss": [(0, 0.9), (10, 0.1), (5_000_000_000, -2.5)],
        "train/epoch_loss": [(0, 3), (1, 2)],
        "validation/epoch_loss": [(0, 4), (1, 3.5)],
    }
    assert folder.problems == []


def test_a_tag_that_two_folders_have_must_be_given_with_its_folder(folder):
    shutil.copytree(EVENTS, folder.path / "output/logs")

    found = folder.curves(a={"key": "validation/epoch_loss", "in_events": True}, b={"key": "epoch_loss"})

    assert found == {"a": [(0, 4), (1, 3.5)], "b": []}
    assert "b may be logs/train/epoch_loss or logs/validation/epoch_loss;" in folder.problems[0]


def test_an_event_file_is_read_as_it_grows_and_damage_is_named(folder):
    (data,) = (path.read_bytes() for path in EVENTS.glob("torch/*"))
    for start in range(0, len(data), len(data) // 40):
        folder.write("events.out.tfevents.1", data[start : start + len(data) // 40], "ab")
        found = folder.curves()
        assert folder.problems == []
    assert found == {"train/loss": [(0, 0.9), (10, 0.1), (5_000_000_000, -2.5)]}

    folder.write("events.out.tfevents.1", data[:-8] + b"\xff" + data[-7:])
    assert folder.curves() == {"train/loss": [(0, 0.9), (10, 0.1)]}
    assert folder.problems[0].startswith("events.out.tfevents.1 cannot be parsed: the record at byte")


@pytest.mark.parametrize(
    "text",
    [
        LIGHTNING,
        "\ufeff" + LIGHTNING.replace(",", ";").rstrip(),
        LIGHTNING.replace(",", "\t").replace("\r\n", "\r"),
        LIGHTNING.replace(",", ",   ").replace("\r\n", "\n\n"),
        LIGHTNING.replace("epoch,step", '"Epoch","Step"').replace(",,", ",NA,"),
        "# started at noon\n" + LIGHTNING,
    ],
    ids=["clean", "from a spreadsheet", "tabs", "padded", "quoted", "after a comment"],
)
def test_a_csv_gives_each_column_by_its_real_steps(folder, text):
    folder.write("lightning_logs/version_0/metrics.csv", text)

    assert folder.curves() == {"train_loss": [(49, 0.9), (99, 0.7)], "val_loss": [(49, 0.8), (99, 0.6)]}
    assert folder.problems == []


def test_a_restart_in_a_new_folder_goes_on_with_the_curve_and_replaces_the_steps_that_it_repeats(folder):
    folder.write("lightning_logs/version_9/metrics.csv", "step,loss\n1,9\n2,8\n3,7\n4,6\n")
    folder.write("lightning_logs/version_10/metrics.csv", "step,loss\n3,7.5\n")

    assert folder.curves() == folder.curves(loss={"file": "metrics.csv"}) == {"loss": [(1, 9), (2, 8), (3, 7.5)]}


def test_a_csv_that_is_rewritten_with_a_new_column_is_read_again(folder):
    folder.write("metrics.csv", "step,loss\n1,9\n")
    assert folder.curves() == {"loss": [(1, 9)]}
    folder.write("metrics.csv", "acc,step,loss\n,1,9\n0.5,2,\n")
    assert folder.curves() == {"acc": [(2, 0.5)], "loss": [(1, 9)]}


def test_the_trainers_newest_whole_state_gives_the_curve_and_its_final_evaluation_the_last_value(folder):
    folder.write("trainer_state.json", state(9))
    folder.write("checkpoint-20/trainer_state.json", state(9, 8))
    folder.write("checkpoint-30/trainer_state.json", state(9, 8, 7)[:-30])
    assert folder.curves() == folder.curves(loss={"file": "trainer_state.json"}) == {"loss": [(10, 9), (20, 8)]}

    folder.write("checkpoint-30/trainer_state.json", state(9, 8, 7))
    folder.write(
        "eval_results.json", json.dumps({"epoch": 1.5, "loss": 6.5, "f1": {"macro": 0.5}, "ok": True}, indent=4)
    )
    assert folder.curves() == {"loss": [(10, 9), (20, 8), (30, 7), (30, 6.5)], "f1.macro": [(1.5, 0.5)]}


@pytest.mark.parametrize(
    ("one", "other"),
    [("train_log.csv", "val_log.csv"), ("val_results.json", "test_results.json"), ("cifar10/m.csv", "cifar100/m.csv")],
)
def test_two_files_that_differ_on_a_metric_are_not_taken_for_a_restart(folder, one, other):
    for name, loss in ((one, 1), (other, 2)):
        folder.write(name, json.dumps({"loss": loss}) if name.endswith("json") else f"step,loss\n1,{loss}\n")

    assert folder.curves() == {f"{one}/loss": [(1, 1)], f"{other}/loss": [(1, 2)]}
    assert folder.curves(loss={}, chosen={"key": f"{one}/loss"}) == {"loss": [], "chosen": [(1, 1)]}
    assert "metric loss may be" in folder.problems[0]


@pytest.mark.parametrize(("metrics", "expected"), [({}, {"a.csv/f1": 1, "b.csv/f1": 2}), ({"f1": {}}, {})])
def test_a_curve_that_was_stored_before_its_name_became_ambiguous_is_dropped(lab, metrics, expected):
    command = "printf 'step,f1\\n1,1\\n' > a.csv; echo written; until [ -e $GO ]; do sleep .1; done; mv $GO b.csv"
    run, result = lab.start(command=command, metrics=metrics, env={"GO": str(lab.folder / "go")})
    lab.await_output("written")
    meanwhile.collect(run, eventually(lambda: run.read().live_job and run.read().unfinished))
    assert run.read().metrics == {"f1": 1}

    lab.write("b.csv", "step,f1\n1,2\n").rename(lab.folder / "go")

    assert result.result(60).metrics == expected


def test_files_that_agree_give_one_metric_and_a_link_that_loops_hides_none(folder):
    folder.write("all_results.json", '{"eval_f1": 0.5}')
    folder.write("eval_results.json", '{"eval_f1": 0.5}')
    (folder.path / "output/latest").symlink_to("latest")
    assert folder.curves() == folder.curves(eval_f1={}) == {"eval_f1": [(1, 0.5)]}


def test_a_results_file_of_the_code_counts_once_the_program_has_written_it_again(lab):
    lab.write("code/metrics.json", '{"accuracy": 0.91}')
    assert lab.train(code="../../code", command="sed -i s/91/95/ metrics.json").metrics == {"accuracy": 0.95}


def test_a_results_file_may_quote_its_numbers_and_have_any_line_ends(folder):
    folder.write("Results.JSON", '{\r "f1": "0.75",\r "seed": "1",\r "version": "1.2.3"\r}')
    assert folder.curves() == {"f1": [(1, 0.75)]}


def test_other_files_are_not_taken_for_curves(folder):
    folder.write("predictions.csv", "id,score\n1,0.5\n")
    folder.write("train.log", "INFO starting step 1, epoch 0\nstep 1, loss 3\n")
    folder.write("results.json", '[{"image_id": 1, "score": 0.5}]')
    folder.write("config.json", '{"layers": 4}')
    folder.write("wandb/run-1/files/metrics.csv", LIGHTNING)

    assert (folder.curves(), folder.problems) == ({}, [])


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("eval_results.json", "{'loss': 1}", "Expecting property name enclosed in double quotes: line 1 column 2"),
        ("eval_results.json", '{\n "loss": 1,\n', "Expecting property name enclosed in double quotes: line 3"),
        ("metrics.jsonl", '{"step": 1, "loss": 1}\noops\n{"step": 2, "lo', "line 2 is not JSON"),
        ("metrics.csv", "step,loss\n1,2\n3,4,5\n6", "line 3 has 3 cells under 2 headings"),
    ],
)
def test_a_file_that_cannot_be_parsed_is_named(folder, name, text, problem):
    folder.write(name, text)
    for sources in ({}, {"loss": {"file": name}}):
        folder.curves(**sources)
        (said,) = folder.problems
        assert said.startswith(f"{name} cannot be parsed: {problem}")


def test_losses_are_kept_among_more_metrics_than_the_limit(folder):
    folder.write("metrics.jsonl", json.dumps({"step": 1, **{f"norm_{n}": n for n in range(500)}, "val_loss": 1}) + "\n")

    found = folder.curves()

    assert (len(found), next(iter(found))) == (60, "val_loss")
    assert folder.problems[0].startswith("only 60 of")


def test_each_line_and_record_is_parsed_once_however_often_it_is_asked(folder, monkeypatch):
    taken = []
    for kind, method in (
        (logs.Log, "take"),
        (tables.Csv, "take"),
        (tables.Json, "take"),
        (events.Events, "_add_event"),
    ):
        usual = getattr(kind, method)
        monkeypatch.setattr(
            kind, method, lambda self, data, usual=usual, **more: (taken.append(data), usual(self, data, **more))
        )
    shutil.copytree(EVENTS / "torch", folder.path / "output/logs")
    folder.write("metrics.csv", "step,b\n")
    sources = {"b": {"file": "metrics.csv"}, "c": {"file": "m.jsonl"}, "d": {"key": "train/loss", "in_events": True}}

    for step in range(1, 6):
        folder.write("attempt-1", f"[rank 0] a={step}\n", "ab")
        folder.write("metrics.csv", f"{step},1\n", "ab")
        folder.write("m.jsonl", f'{{"c": {step}}}\n', "ab")
        found = folder.curves({"a": r"a=(\d)"}, **sources)

    assert [len(points) for points in found.values()] == [5, 5, 5, 3]
    assert len(taken) == len(set(taken)) > 16


@given(st.lists(st.tuples(st.sampled_from([0, 1]), st.integers(0, 999))), st.lists(st.integers(0, 300), max_size=3))
def test_a_log_gives_the_same_curve_wherever_the_polls_fall(tmp_path_factory, lines, cuts):
    folder, text = Folder(tmp_path_factory.mktemp("run")), "".join(f"[rank {rank}] loss {n}\r\n" for rank, n in lines)
    for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), None], strict=True):
        with (folder.path / "output/attempt-1").open("ab") as log:
            log.write(text[start:end].encode())
        found = folder.curves({"loss": r"loss (\d+)"})

    assert found["loss"] == list(enumerate((n for rank, n in lines if rank == min(lines)[0]), 1))


@targets_in_ci("local", "ssh")
def test_with_no_metrics_key_curves_are_found_while_the_job_runs_but_not_those_that_came_with_the_code(lab, target):
    lab.write("code/old/metrics.csv", "step,stale\n1,1\n")
    lab.write("code/lines", LIGHTNING)
    script = """mkdir -p lightning_logs/version_0; cp lines lightning_logs/version_0/metrics.csv
        echo {oops > {{ output_dir }}/eval_results.json; echo written; sleep 1000"""
    run, result = lab.start(code="../../code", command=script)
    lab.await_output("written")
    attempt = eventually(lambda: run.read().live_job and run.read().unfinished)

    assert meanwhile.watch_of(run, attempt, "", None).wake_at < time.time() + 60
    meanwhile.collect(run, attempt)

    assert read_curves(run) == {"train_loss": [(49, 0.9), (99, 0.7)], "val_loss": [(49, 0.8), (99, 0.6)]}
    lab.cli("cancel", run.id)
    record = result.result(120)
    assert record.metrics == {"train_loss": 0.7, "val_loss": 0.6}
    assert [warning.partition(":")[0] for warning in record.warnings] == ["eval_results.json cannot be parsed"]
    assert not [name for name in record.files if "curves" in name]


def test_a_metric_with_only_a_goal_is_found_by_name_and_one_that_is_nowhere_gets_a_warning(lab):
    metrics = {"val_loss": {"goal": "max", "use": "best"}, "f1": {"tensorboard": "eval/f1"}}
    record = lab.train(command=["bash", "-c", 'printf "$0" > metrics.csv', LIGHTNING], metrics=metrics)

    assert record.metrics == {"val_loss": 0.8}
    assert record.warnings == ["metric f1 was not found in the program's files; check its file and key"]


def test_an_evaluation_with_no_metrics_key_gives_the_run_those_of_its_results_file(lab):
    record = lab.train(
        command="cd {{ output_dir }}; touch step-1; printf 'step,loss,f1\\n1,2,0.1\\n' > log.csv",
        checkpoints={"pattern": "step-{step}"},
        evaluate="""echo '{"f1": 0.9}' > {{ output_dir }}/eval_results.json""",
    )
    assert record.metrics == {"f1": 0.9, "loss": 2}
