"""The model files of docs/recipes.md, with programs that use each framework as its manual does."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import yaml

from tests.beds import FRAMEWORKS, REPOSITORY, output_of
from tests.frameworks.test_launchers import SETUP
from tests.lab import BIN
from trainflow.admin.fetching import fetch
from trainflow.agent import files
from trainflow.runs.results.metrics import read_curves

pytestmark = pytest.mark.frameworks
RECIPES = dict(re.findall(r"## (\w+)\n\n```yaml\n(.*?)```", (REPOSITORY / "docs/recipes.md").read_text(), re.DOTALL))
ON_THE_CPU = {"ACCELERATE_USE_CPU": "true", "HF_HUB_OFFLINE": "1"}


def recipe(lab, name, **changes):
    """Unless `changes` say otherwise, the frameworks are the installed ones, since they take several GB."""
    code = shutil.copytree(Path(__file__).with_name("recipes"), lab.folder / "my-repository")
    (code / f"with_{name.lower()}.py").rename(code / "train.py")
    written = yaml.safe_load(RECIPES.get(name, "{}"))
    return lab.model(**written | {"environment": None, "env": ON_THE_CPU} | changes)


def steps(lab):
    return {name: [step for step, _ in points] for name, points in read_curves(lab.run).items()}


@pytest.fixture
def on_slurm(lab, slurm_bed):
    lab.cluster(slurm_bed.slurm(setup=SETUP), slurm_bed.connection)


@pytest.mark.parametrize("named", [True, False], ids=["as written", "with no metrics key"])
def test_transformers(lab, on_slurm, named):
    model = recipe(lab, "Transformers", **({} if named else {"metrics": None, "promote": None}))
    extra = ["--use_cpu", "--logging_steps=2", "--ddp_backend=gloo", *([] if named else ["--report_to=tensorboard"])]

    record = lab.train(model, {"nodes": 2, "learning_rate": 0.01, "--": extra})

    assert (record.error, record.warnings) == (None, []), lab.output()
    results = json.loads(next(Path(record.directory).rglob("eval_results.json")).read_text())
    assert record.metrics["eval_loss"] == pytest.approx(results["eval_loss"], rel=1e-4)
    assert steps(lab)["loss"] == steps(lab)["eval_loss"][:3] == [2, 4, 6]
    assert named or steps(lab)["train/loss"] == [2, 4, 6]


def test_transformers_goes_on_in_a_new_run_and_loads_the_best_model_of_the_earlier_one(lab, on_slurm):
    extra = ["--use_cpu", "--logging_steps=2", "--ddp_backend=gloo", "--greater_is_better=true"]  # The first is best.
    model = recipe(lab, "Transformers", metrics={"eval_loss": {"goal": "max"}, "loss": {}})
    first = lab.train(model, {"nodes": 2, "processes_per_node": 1, "learning_rate": 0.01, "--": extra})
    files.remove(lab.run.workspace().folder.path)

    record = lab.again("resume", first, epochs=5)

    assert (record.error, record.warnings, record.checkpoint.step) == (None, [], 20), lab.output()
    assert steps(lab)["loss"] == list(range(2, 21, 2))
    assert record.result.files["model.safetensors"] == first.result.files["model.safetensors"]
    load = "import sys, transformers; transformers.AutoModel.from_pretrained(sys.argv[1])"
    output_of(FRAMEWORKS / "python", "-c", load, fetch(lab.run, "weights").path, env=os.environ | ON_THE_CPU)


def test_lightning_goes_on_in_a_new_run_with_changed_code(lab, on_slurm):
    model = recipe(lab, "Lightning", recovery={"restarts": 0})
    killed = lab.train(model, {"nodes": 2, "processes_per_node": 1})
    files.remove(lab.run.workspace().folder.path)
    program = lab.folder / "my-repository/train.py"
    program.write_text(program.read_text().replace("max_epochs=4", "max_epochs=5"))

    record = lab.again("resume", killed)

    assert (killed.checkpoint.step, record.error, record.checkpoint.step) == (8, None, 20), lab.output()
    assert read_curves(lab.run)["train_loss"] == [(step, 100 - step) for step in range(1, 20, 2)]


@pytest.mark.parametrize("extra", [[], ["--csv"]], ids=["tensorboard", "csv"])
def test_lightning_resumes_and_its_two_versions_are_one_curve(lab, on_slurm, extra):
    record = lab.train(recipe(lab, "Lightning"), {"nodes": 2, "processes_per_node": 1, "--": extra})

    assert [attempt.cause for attempt in record.attempts] == ["killed", "completed"], lab.output()
    assert read_curves(lab.run) == {
        "train_loss": [(step, 100 - step) for step in range(1, 16, 2)],
        "val_loss": [(step, 49 - step) for step in (3, 7, 11, 15)],
    }
    assert record.warnings == []


def test_accelerate(lab, on_slurm):
    record = lab.train(recipe(lab, "accelerate"), {"nodes": 2})

    assert (record.error, record.result.name) == (None, "step_20"), lab.output()
    assert read_curves(lab.run) == {"ranks": [(10, 4), (20, 4)]}


def test_keras_gives_its_csv_and_both_folders_of_events(lab):
    lab.train(recipe(lab, "Keras", code="../../my-repository", command="python train.py", setup=SETUP))

    curves = read_curves(lab.run)
    assert (steps(lab)["loss"], steps(lab)["val_loss"]) == ([0, 1, 2, 3], [1, 3]), lab.output()
    assert dict(curves["train/epoch_loss"]) == pytest.approx(dict(curves["loss"]), rel=1e-6)
    assert dict(curves["validation/epoch_loss"]) == pytest.approx(dict(curves["val_loss"]), rel=1e-6)


def test_hydra_in_an_environment_from_the_package_index(airflow_lab):
    lab = airflow_lab
    recipe(lab, "Hydra", environment="requirements.txt")

    done = lab.cli("run", "model", "-p", "trainer.steps=3", "--json", "--", "+experiment=small", "~trainer.milestones")

    (said,) = re.findall(r"\{.*\}", done.stderr)
    optimizer = {"name": "adam", "lr": 0.001}
    assert json.loads(said) == {"optimizer": optimizer, "trainer": {"steps": 3}, "experiment": {"width": 8}}
    assert json.loads(done.stdout)["environment"]["packages"]["hydra-core"] == "1.3.8"


def test_hydra_reads_every_value_as_it_was_written(lab):
    texts = ["007", "true", "a b", "a=b,c", 'say "hi"', "it's", "end\\", "a\\b", "", "[x]", "null", "s3://b/k", "é"]
    values = {f"text{number}": text for number, text in enumerate(texts)} | {"rate": 1e-5, "on": False}
    values |= {"nested": [texts, {"a": 1, "b": "x y"}]}
    command = "python train.py {{ params | overrides('+given.') }}"
    params = {name: {"default": value} for name, value in values.items()}
    recipe(lab, "Hydra", command=command, setup=SETUP)
    keys = yaml.safe_load((lab.configs / "models/model.yaml").read_text()) | {"params": params}
    lab.write("configs/models/model.yaml", json.dumps(keys))

    lab.train()

    assert json.loads(lab.output(rank=0))["given"] == values


def test_a_uv_project_is_installed_from_its_lock_where_there_is_only_pip(lab):
    lab.write("code/pyproject.toml", '[project]\nname = "mine"\nversion = "1"\ndependencies = ["six==1.17.0"]\n')
    output_of(BIN / "uv", "lock", "--no-python-downloads", f"--python={FRAMEWORKS}/python", cwd=lab.folder / "code")
    lab.cluster({"type": "local", "build": {"setup": f"PATH={os.path.dirname(os.path.realpath(BIN / 'python'))}:/bin"}})

    record = lab.train(code="../../code", environment="pyproject.toml", command="python -c 'import six; print(six)'")

    assert record.environment.packages == {"six": "1.17.0"}, record.error
    assert record.environment.path in lab.output()
