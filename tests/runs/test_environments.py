"""Virtual environments, built by the real uv and pip from wheels that the tests make, with no index."""

import os
import re
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.beds import TOOLS, eventually, output_of
from tests.lab import BIN, targets_in_ci
from trainflow.admin.gc import clean_up
from trainflow.agent import processes
from trainflow.agent.environments import cache
from trainflow.agent.environments.inputs import Inputs
from trainflow.agent.protocol.environments import Recipe
from trainflow.errors import ConfigError

NO_INDEX = "--no-index\n--find-links wheels\n"
PROGRAM = "import greeting, sys; print('version', greeting.VERSION, 'in', sys.prefix)"
WITH_UV = f'export PATH="$PATH:{BIN}"'
# A build back end that needs no download. It installs src/ as an editable package, with a script.
BACKEND = """
import os, zipfile
def build_editable(folder, *_, **__):
    with zipfile.ZipFile(f"{folder}/mine-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("mine.pth", os.path.abspath("src"))
        wheel.writestr("mine-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: mine\\nVersion: 1\\n")
        wheel.writestr("mine-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr("mine-1.dist-info/entry_points.txt", "[console_scripts]\\ntrain = mine:main\\n")
        wheel.writestr("mine-1.dist-info/RECORD", "")
    return "mine-1-py3-none-any.whl"
"""
PROJECT = """
[project]
name = "mine"
version = "1"
requires-python = ">=3.9"
optional-dependencies.train = ["greeting"]
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
[tool.uv]
no-index = true
find-links = ["wheels"]
"""


def wheel(lab, version, folder="code/wheels"):
    with zipfile.ZipFile(lab.write(f"{folder}/greeting-{version}-py3-none-any.whl", b""), "w") as archive:
        info = f"greeting-{version}.dist-info"
        archive.writestr(zipfile.ZipInfo("greeting.py"), f"VERSION = {version}")
        archive.writestr(
            zipfile.ZipInfo(f"{info}/METADATA"), f"Metadata-Version: 2.1\nName: greeting\nVersion: {version}\n"
        )
        archive.writestr(
            zipfile.ZipInfo(f"{info}/WHEEL"), "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        archive.writestr(zipfile.ZipInfo(f"{info}/RECORD"), "")


def model(lab, requirements=NO_INDEX + "greeting==1\n", **keys):
    for version in (1, 2):
        wheel(lab, version)
    lab.write("code/requirements.txt", requirements)
    lab.write("code/train.py", PROGRAM)
    env = {
        "UV_PYTHON_DOWNLOADS": "never",
        "UV_OFFLINE": "1",
        "UV_NO_CACHE": "1",
        "PIP_NO_INDEX": "1",
        **keys.pop("env", {}),
    }
    return {"code": "../../code", "command": "python train.py", "environment": "requirements.txt", "env": env, **keys}


def with_uv(lab, **build):
    """Adds to the lab's cluster file."""
    file = lab.project.cluster(lab.default_cluster)
    keys = file.cluster.model_dump(mode="json", exclude_unset=True)
    lab.cluster(keys | {"build": {"setup": [WITH_UV], **build}})


def uv_mounts():
    """What an image needs to run this machine's uv."""
    return [f"{BIN}/uv:/usr/bin/uv", *re.findall(r"=> (/\S+)", output_of("ldd", BIN / "uv"))]


def builds(caplog):
    return caplog.text.count("building the environment")


@pytest.fixture(autouse=True)
def _all_messages(caplog):
    caplog.set_level("INFO", "trainflow")


@targets_in_ci("local", "ssh", "slurm")
def test_every_rank_runs_in_the_environment_which_a_later_run_with_other_code_reuses(lab, target, caplog):
    with_uv(lab)
    keys = model(lab, resources={"nodes": target}, setup="python -c 'import greeting'")

    first = lab.train(**keys)
    assert lab.output().count("version 1 in") == target, first.error
    assert (first.environment.packages, first.environment.installer) == ({"greeting": "1"}, "uv")
    assert first.environment.path in lab.output(rank=0)

    built = builds(caplog)
    lab.write("code/train.py", f"{PROGRAM}; print('edited')")
    assert lab.train(**keys).environment == first.environment
    assert "edited" in lab.output()
    assert builds(caplog) == built == len(lab.run.workspace().backend.remotes())


def test_pip_builds_it_where_there_is_no_uv(lab):
    lab.cluster({"type": "local", "build": {"setup": "PATH=/usr/bin:/bin"}})
    record = lab.train(**model(lab))

    assert (record.environment.installer, record.environment.packages["greeting"]) == ("pip", "1")
    assert "version 1 in" in lab.output()


def test_a_failed_build_submits_nothing_shows_the_installers_message_and_hides_secrets(lab):
    with_uv(lab, setup=[WITH_UV, 'echo "logging in with $TOKEN"'])
    lab.credentials.variables["token"] = "s3cret"
    keys = model(lab, NO_INDEX + "greeting==3\n", secrets={"TOKEN": {"variable": "token"}})

    record = lab.train(**keys)

    assert (record.state, record.attempts) == ("failed", [])
    assert "model.yaml:4: environment: " in record.error
    assert "cannot install requirements.txt" in record.error
    assert "greeting==3" in record.error
    assert os.listdir(f"{lab.run.config.cluster.root}/environments") == []


def test_runs_that_race_build_it_once(lab, caplog):
    with_uv(lab, setup=[WITH_UV, f"echo >> {lab.folder}/builds; sleep 2"])
    roots = lab.project.cluster("target").cluster.model_dump(mode="json", exclude_unset=True)
    runs = []
    for number in range(3):  # Clusters that differ have a connection each, as workers do.
        lab.cluster(roots | {"description": str(number)})
        runs.append(lab.stage(**model(lab)))

    with ThreadPoolExecutor() as pool:
        records = list(pool.map(lab.drive, runs))

    assert {(record.state, record.environment.path) for record in records} == {
        ("succeeded", records[0].environment.path)
    }
    assert (lab.folder / "builds").read_text() == "\n"
    assert "so this one waits" in caplog.text


def test_the_turn_of_a_builder_that_died_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SILENCE", 0.5)
    (turn := tmp_path / "key.turn").write_text("another")
    with cache._turn(str(turn), lambda text: None):
        assert turn.read_text() != "another"
    assert not turn.exists()


def test_a_build_whose_agent_is_killed_stops_and_is_begun_again_at_once(lab, caplog):
    pid_file = lab.folder / "pid"
    with_uv(lab, setup=[WITH_UV, f"[ -e {pid_file} ] || sh -c 'echo $$ > {pid_file}; exec sleep 1000'"])
    run, result = lab.start(**model(lab))
    pid = int(eventually(lambda: pid_file.exists() and pid_file.read_text()))

    run.workspace().backend.remotes()[0]._session.channel.interrupt()

    eventually(lambda: not processes.birth(pid), 20)
    assert (result.result(cache.SILENCE - 5).state, builds(caplog)) == ("succeeded", 2)


def test_an_environment_that_a_purge_has_thinned_is_built_again_and_gc_removes_those_that_no_run_needs(lab):
    with_uv(lab)
    first = lab.train(**model(lab)).environment
    next(Path(first.path).rglob("greeting.py")).unlink()
    waiting = lab.stage()
    lab.drive_training(waiting)
    second = waiting.read().environment
    assert (second.key, "version 1" in lab.output(waiting)) == (first.key, True)
    other = lab.train(**model(lab, NO_INDEX + "greeting==2\n")).environment

    list(clean_up(lab.run.workspace().backend, [lab.run.store], bool, 0, orphans=False, dry_run=False))

    assert (Path(second.path).exists(), Path(other.path).exists()) == (True, False)


def test_a_project_is_installed_from_its_lock_and_each_run_imports_its_own_code(lab, caplog):
    with_uv(lab)
    keys = model(lab, environment={"file": "pyproject.toml", "extras": "train"}, command="train")
    lab.write("code/backend.py", BACKEND)
    lab.write("code/pyproject.toml", PROJECT)
    output_of(BIN / "uv", "lock", "--offline", "--no-cache", "--resolution=highest", cwd=lab.folder / "code")

    for text in ("first", "second"):
        lab.write("code/src/mine.py", f"import greeting\ndef main(): print('{text}', greeting.VERSION)")
        record = lab.train(**keys)
        assert lab.output(rank=0) == f"{text} 2\n", record.error
    assert (record.environment.packages, builds(caplog)) == ({"greeting": "2", "mine": "1"}, 1)

    lab.write("code/pyproject.toml", PROJECT.replace('["greeting"]', '["greeting<2"]'))
    assert "--locked" in lab.train(**keys).error


def test_an_evaluations_own_environment_fails_before_training(lab):
    with_uv(lab)
    lab.write("code/eval.txt", NO_INDEX + "absent\n")
    record = lab.train(**model(lab, checkpoints="auto", evaluate={"command": "true", "environment": "eval.txt"}))
    assert (record.attempts, "cannot install eval.txt" in record.error) == ([], True)


def test_hosts_with_their_own_disks_get_the_versions_of_the_first(lab, slurm_bed):
    index = f"/srv/scratch/wheels-{os.getpid()}"
    for host, versions in {"n1": [1], "n2": [1, 2]}.items():
        for version in versions:
            wheel(lab, version, host)
        shutil.copytree(lab.folder / host, slurm_bed.path(index, host), dirs_exist_ok=True)
    lab.cluster(slurm_bed.hosts(build={"setup": WITH_UV}), slurm_bed.connection)

    lab.train(**model(lab, f"--no-index\n--find-links {index}\ngreeting", resources={"nodes": 2}))

    assert lab.output().count("version 1 in") == 2


@pytest.mark.parametrize(("where", "builder"), [("job", "n[12]"), ("another machine", "n3")])
def test_it_is_built_where_the_cluster_file_says(lab, slurm_bed, where, builder):
    lab.credentials.connections["transfer"] = type(slurm_bed.connection)(
        "transfer", "n3", extra=slurm_bed.connection.extra
    )
    keys = slurm_bed.slurm()
    build = {"where": "job"} if where == "job" else {"connection": "transfer"}
    lab.cluster(
        keys | {"build": {**build, "setup": [WITH_UV, f"hostname >> {keys['root']}/builders"]}}, slurm_bed.connection
    )

    record = lab.train(**model(lab, resources={"nodes": 2}, slurm={"exclude": "n3"}))

    assert (record.environment.packages, lab.output().count("version 1 in")) == ({"greeting": "1"}, 2)
    assert slurm_bed.ssh(f"grep -cx '{builder}' {keys['root']}/builders; wc -l < {keys['root']}/builders") == "1\n1"


@pytest.mark.soak
def test_under_apptainer_it_is_built_in_the_image_before_the_queue(lab, slurm_bed):
    container = {"runtime": f"{TOOLS}/services/bin/apptainer", "binds": uv_mounts()}
    lab.cluster(slurm_bed.slurm(container=container, setup=f'PATH="$PATH:{TOOLS}/services/bin"'), slurm_bed.connection)

    record = lab.train(**model(lab, image=str(TOOLS / "rootfs/python"), command="cat /etc/image-name; python train.py"))

    assert lab.output(rank=0).endswith(f"pythonversion 1 in {record.environment.path}\n"), record.error


def key_of(tmp_path, files, file="env/train.txt"):
    with zipfile.ZipFile(tmp_path / "code.zip", "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    recipe = Recipe(str(tmp_path / "code.zip"), file, (), None, "python3", False, True, (), {}, None, None, False, 0)
    return Inputs(recipe).key(0)


@pytest.mark.parametrize(
    ("requirements", "counting"),
    [
        ("numpy\nvendor\n# -r base.txt", []),
        ("\ufeff-r base.txt  # shared\r\n", ["env/base.txt", "pins.txt"]),
        ("--constraint=../pins.txt", ["pins.txt"]),
        ("./vendor[fast] ; python_version > '3'", ["vendor/setup.py", "vendor/lib.py"]),
        ("lib @ file:vendor/", ["vendor/setup.py", "vendor/lib.py"]),
        ("-e vendor", ["vendor/setup.py"]),
        ("-e ./kernels", ["kernels/fast.cu"]),
    ],
)
def test_the_key_changes_with_exactly_the_files_that_decide_what_is_installed(tmp_path, requirements, counting):
    others = ["train.py", "env/base.txt", "pins.txt", "vendor/setup.py", "vendor/lib.py", "kernels/fast.cu"]
    files = dict.fromkeys(others, "") | {"env/train.txt": requirements, "env/base.txt": "-c ../pins.txt\n"}
    key = key_of(tmp_path, files)

    assert [name for name in others if key_of(tmp_path, files | {name: files[name] + "#"}) != key] == counting


@pytest.mark.parametrize(
    ("file", "files", "counting"),
    [
        (
            "packages/train/pyproject.toml",
            {"pyproject.toml": "[tool.uv.workspace]", "uv.lock": "", "packages/train/pyproject.toml": "[project]"},
            ["pyproject.toml", "uv.lock", "packages/train/pyproject.toml"],
        ),
        (
            "dev.txt",
            {"dev.txt": "-e .\n", "pyproject.toml": 'file = ["deps/base.txt"]', "deps/base.txt": "", "words.txt": ""},
            ["dev.txt", "pyproject.toml", "deps/base.txt"],
        ),
        ("a.txt", {"a.txt": "-e .\n", "setup.py": 'package_dir={"": "lib"}', "lib/a.py": ""}, ["a.txt", "setup.py"]),
        (
            "a.txt",
            {"a.txt": "-e .\n", "setup.py": 'package_dir={"mine": "lib"}', "lib/a.py": ""},
            ["a.txt", "setup.py", "lib/a.py"],
        ),
    ],
    ids=["a workspace's member", "dependencies from a file", "a folder of packages", "a renamed package"],
)
def test_the_key_follows_what_a_project_refers_to(tmp_path, file, files, counting):
    key = key_of(tmp_path, files, file)
    assert [name for name in files if key_of(tmp_path, files | {name: files[name] + "#"}, file) != key] == counting


def test_a_poetry_project_is_refused_since_uv_would_install_nothing(lab):
    lab.write("code/pyproject.toml", '[tool.poetry.dependencies]\nsix = "*"')
    record = lab.train(**model(lab, environment="pyproject.toml"))
    assert (record.attempts, "poetry export" in record.error) == ([], True)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (
            {"environment": "requirement.txt"},
            "environment: .* not in the code package; did you mean 'requirements.txt'",
        ),
        ({"environment": "../../code/requirements.txt"}, "give the file's path inside 'code'"),
        ({"environment": "environment.yml"}, "activate a conda environment in 'setup'"),
        ({"code": None, "command": "true"}, "name its folder in 'code'"),
    ],
)
def test_a_wrong_file_is_refused_before_anything_is_sent(lab, keys, said):
    with pytest.raises(ConfigError, match=said):
        lab.stage(**model(lab) | keys)
