"""The commands, as a person runs them."""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import jsonschema
import pytest
import yaml
from packaging.requirements import Requirement

from tests.beds import REPOSITORY, WITH_THIS_PYTHON, output_of
from tests.lab import BIN, processes_of, targets_in_ci
from trainflow.runs.steps import train


def test_a_starter_project_runs_as_it_is_and_its_run_can_be_found(airflow_lab):
    lab = airflow_lab
    lab.cli("init")
    assert "nothing was written" in lab.cli("init", status=2).stderr
    assert lab.cli("validate").stdout == "1 model and 1 cluster: no errors\n"

    lines = lab.cli("run", "example", "-p", "steps=50").stdout.splitlines()

    assert {"prepare", "stage_data", "package_code", "train", "collect", "promote"} <= set(lines)
    assert "  [rank 0] step 50 loss 0.12471" in lines
    assert len(lines) < 30
    (record,) = json.loads(lab.cli("runs", "--json").stdout)
    assert lines[-1].split() == ["checkpoint", record["checkpoint"]["path"]]
    assert f"{record['run_id']}  succeeded" in lab.cli("runs", "example").stdout
    assert (
        lab.cli("logs", record["run_id"][-8:], "--rank", "0").stdout == "step 25 loss 0.63581\nstep 50 loss 0.12471\n"
    )
    assert record["run_id"] in Path(lab.cli("report", "example", "--no-open").stdout.strip()).read_text()
    assert "removed 1 run folder and 2 cached datasets" in lab.cli("gc", "local", "--min-age", "0").stdout
    assert "ok      root:" in lab.cli("doctor", "local").stdout


@targets_in_ci("local")
def test_the_digits_model_trains_unchanged_on_every_back_end(airflow_lab, target):
    lab = airflow_lab
    shutil.copytree(REPOSITORY / "configs/models", lab.configs / "models", dirs_exist_ok=True)
    (lab.folder / "examples").symlink_to(REPOSITORY / "examples")
    options = []
    if lab.default_cluster != "local":
        keys = yaml.safe_load((lab.configs / "clusters/target.yaml").read_text())
        lab.cluster({**keys, "setup": WITH_THIS_PYTHON})
        options = [
            "--cluster",
            "target",
            "-p",
            f"nodes={3 if keys['type'] == 'kubernetes' else 2}",
            "-p",
            "processes_per_node=1",
        ]

    record = json.loads(lab.cli("run", "digits", "--json", "-p", "steps=300", *options).stdout)

    checkpoint = record["checkpoint"]
    assert (record["state"], checkpoint["step"], record["promotion"]) == ("succeeded", 300, "promoted")
    assert record["metrics"]["accuracy"] >= 0.95
    assert checkpoint["files"] == {"step-300.pt": hashlib.sha256(Path(checkpoint["path"]).read_bytes()).hexdigest()}
    assert record == json.loads(Path(record["directory"], "run.json").read_text())


def test_a_failed_run_exits_1_names_the_rank_and_keeps_the_secret(airflow_lab):
    lab = airflow_lab
    lab.credentials.variables["key"] = secret = "do-not-show-this"
    command = 'if [ $RANK = 1 ]; then echo "cannot log in with $KEY"; exit 4; fi; sleep 600'
    lab.model(command=command, secrets={"KEY": {"variable": "key"}}, resources={"processes_per_node": 2})

    done = lab.cli("run", "model", status=1)

    assert (
        "rank 1 on node 0 (localhost) exited with status 4\nIts last lines:\n  | cannot log in with ***" in done.stderr
    )
    assert secret not in done.stdout + done.stderr
    assert not [path for path in lab.home.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


def test_ctrl_c_stops_the_job_and_collects_what_it_saved(airflow_lab):
    lab = airflow_lab
    lab.model(
        command="trap 'touch $TRAINFLOW_OUTPUT_DIR/step-3; exit' TERM; echo up; sleep 600 & wait",
        checkpoints={"pattern": "step-{step}"},
    )
    with subprocess.Popen(
        [BIN / "trainflow", "run", "model"],
        env=lab.environment(),
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as run:
        next(line for line in run.stdout if "[rank 0] up" in line)
        assert "still training" in lab.cli("collect", "model", status=1).stderr
        os.killpg(run.pid, signal.SIGINT)
        summary = run.stdout.read()

    (record,) = json.loads(lab.cli("runs", "--json").stdout)
    assert (run.returncode, record["state"], record["checkpoint"]["step"]) == (1, "cancelled", 3)
    assert record["checkpoint"]["path"] in summary
    assert processes_of(record["run_id"]) == []


def test_a_run_that_airflow_left_can_be_followed_cancelled_and_collected(lab):
    run = lab.stage(command="touch {{ output_dir }}/step-1; echo up; sleep 600", checkpoints={"pattern": "step-{step}"})
    job = train.advance(run, train.take_over(run, 0)).job
    lab.await_output("up", run)

    assert (job.id in lab.cli("runs").stdout, lab.cli("logs", run.id).stdout) == (True, "[rank 0] up\n")
    assert "is cancelled" in lab.cli("cancel", run.id).stdout
    assert processes_of(run.id) == []
    assert json.loads(lab.cli("collect", run.id, "--json").stdout)["checkpoint"]["step"] == 1


@pytest.mark.parametrize(
    ("argv", "said"),
    [
        (["run", "modle"], "did you mean 'model'?"),
        (["run", "model", "-p", "stpes=1"], "did you mean 'steps'?"),
        (["run", "model", "-p", "steps=0"], "below the minimum"),
        (["run", "model", "-p", "steps"], "NAME=VALUE"),
        (["plan", "model", "--cluster", "hpc"], "no cluster 'hpc'"),
        (["logs", "nothing"], "no run 'nothing'"),
        (["runs", "modle"], "did you mean 'model'?"),
        (["gc", "local", "--min-age", "5"], "not a clear duration"),
        (["import", "absent.sbatch"], "cannot read the file"),
    ],
)
def test_bad_input_exits_2_with_the_cure(lab, argv, said):
    lab.model(command="true", params={"steps": {"default": 5, "minimum": 1}})
    done = lab.cli(*argv, status=2)
    assert (done.stdout, said in done.stderr) == ("", True)


def test_validate_reports_the_errors_of_every_file(lab):
    lab.model("a", command="true", data={"d": "absent"})
    lab.model("b", comand="true")
    lab.write("configs/clusters/c.yaml", "type: slurm\n")
    places = [line.split(": ")[0] for line in lab.cli("validate", status=2).stderr.splitlines()]
    assert places == [
        "configs/clusters/c.yaml:1",
        "configs/models/a.yaml:4",
        "configs/models/b.yaml:1",
        "configs/models/b.yaml:2",
    ]


def test_validate_and_plan_import_no_airflow_and_connect_to_nothing(lab):
    lab.cluster({"type": "slurm", "connection": "undefined", "root": "/r"})
    lab.model(command=["train", "{{ world_size }}"], resources={"nodes": 2, "processes_per_node": 3})
    imports = lab.cli("validate", PYTHONPROFILEIMPORTTIME="1").stderr
    assert (" pydantic" in imports, " airflow" in imports) == (True, False)

    done = lab.cli("plan", "model", "--json", PYTHONPROFILEIMPORTTIME="1")

    planned = json.loads(done.stdout)
    assert "#SBATCH --nodes=2\n" in planned["files"]["job.sbatch"]
    assert [(process["node"], process["rank"], process["argv"]) for process in planned["processes"]] == [
        (rank // 3, rank, ["train", "6"]) for rank in range(6)
    ]
    assert (" pydantic" in done.stderr, " airflow" in done.stderr) == (True, False)


def test_the_shipped_files_validate_and_fit_the_schema(lab):
    lab.cli("validate", TRAINFLOW_CONFIGS=str(REPOSITORY / "configs"))
    for kind in ("model", "cluster"):
        validator = jsonschema.Draft202012Validator(json.loads(lab.cli("schema", kind).stdout))
        for path in (REPOSITORY / f"configs/{kind}s").glob("*.yaml"):
            validator.validate(yaml.safe_load(path.read_text()))
        assert not validator.is_valid({"comand": "x"})


def needed_by(distribution, extras=(), found=None):
    """The installed distributions that one depends on, directly or not, by name and extras."""
    found = {} if found is None else found
    for needed in map(Requirement, distribution.requires or ()):
        applies = not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in ("", *extras))
        if applies and (key := (needed.name, *sorted(needed.extras))) not in found:
            found[key] = metadata.distribution(needed.name)
            needed_by(found[key], needed.extras, found)
    return found


@pytest.mark.services
def test_the_wheel_works_in_an_environment_with_only_what_it_declares(airflow_lab):
    lab = airflow_lab
    output_of(sys.executable, "-m", "build", "--wheel", "--outdir", lab.folder / "dist", REPOSITORY)
    output_of(sys.executable, "-m", "venv", "--without-pip", clean := lab.folder / "clean")
    (wheel,) = (lab.folder / "dist").iterdir()
    (packages,) = clean.glob("lib/*/site-packages")
    # Linked from this environment, since installing and compiling them again takes minutes.
    for dependency in needed_by(next(metadata.distributions(path=[str(wheel)]))).values():
        for name in {path.parts[0] for path in dependency.files} - {"..", "__pycache__", *os.listdir(packages)}:
            (packages / name).symlink_to(dependency.locate_file(name))
    (project := lab.folder / "project").mkdir()
    env = lab.environment() | {
        "PATH": f"{clean}/bin:{os.defpath}",
        "PYTHONPATH": "",
        "TRAINFLOW_CONFIGS": "",
        "AIRFLOW_HOME": str(lab.home / "airflow"),
    }
    output_of(sys.executable, "-m", "pip", "--python", clean / "bin/python", "install", "--no-index", wheel, env=env)

    script = "trainflow init && trainflow run example && python -m airflow providers list -o plain"
    said = output_of("sh", "-c", script, cwd=project, env=env)

    assert not (packages / "torch").exists()
    assert "succeeded after" in said
    assert "airflow-provider-trainflow" in said
