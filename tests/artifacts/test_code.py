import io
import os
import shutil
import zipfile

import pytest

from tests.beds import output_of
from trainflow.artifacts.code import build_package
from trainflow.errors import ConfigError, TrainflowError
from trainflow.spec.keys.inputs import Code


def git(folder, *argv):
    return output_of("git", "-C", folder, "-c", "user.name=Test", "-c", "user.email=test@example.org", *argv)


def packed(**keys):
    data, summary = build_package(Code(**keys))
    archive = zipfile.ZipFile(io.BytesIO(data))
    return {name: archive.read(name).decode() for name in archive.namelist()}, summary


@pytest.fixture
def source(lab):
    files = {"train.py": "one", "lib/util.py": "two", ".gitignore": "*.log\nbuild/\n", "lib/.gitignore": "!keep.log\n"}
    for name, text in {
        **files,
        "run.log": "",
        "lib/keep.log": "kept",
        "build/x": "",
        "lib/__pycache__/util.pyc": "",
    }.items():
        lab.write(f"repo/src/{name}", text)
    return lab.folder / "repo/src"


@pytest.fixture
def repository(source):
    git(source.parent, "init", "--initial-branch=main")
    git(source, "add", ".")
    git(source, "commit", "-m", "first")
    return source.parent


def test_the_same_files_give_the_same_bytes_with_or_without_git(lab, source, repository):
    copy = shutil.copytree(source, lab.folder / "copy", copy_function=shutil.copyfile)
    os.utime(copy / "train.py", (0, 0))
    files, summary = packed(path=str(copy))

    assert set(files) == {"train.py", "lib/util.py", ".gitignore", "lib/.gitignore", "lib/keep.log"}
    assert summary.sha256 == packed(path=str(source))[1].sha256 == packed(git=str(repository), path="src")[1].sha256


def test_the_working_tree_is_packed_as_it_is_and_a_ref_as_it_was(source, repository):
    commit = git(source, "rev-parse", "HEAD")
    git(source, "tag", "v1")
    assert packed(path=str(source))[1].dirty is False
    (source / "train.py").write_text("edited")
    (source / "new.py").write_text("untracked")
    (source / "lib/util.py").unlink()

    files, summary = packed(path=str(source), exclude=["*.log"])
    assert (files["train.py"], files["new.py"], summary.git_commit, summary.dirty) == (
        "edited",
        "untracked",
        commit,
        True,
    )
    assert not {"lib/util.py", "lib/keep.log"} & files.keys()
    git(source, "commit", "-am", "second")
    for ref in ("v1", commit, commit[:8]):
        files, summary = packed(git=str(repository), ref=ref, path="src")
        assert (files["train.py"], summary.git_commit, summary.dirty) == ("one", commit, False)
    with pytest.raises(TrainflowError, match="no branch, tag or commit 'v2'"):
        packed(git=str(repository), ref="v2")


def test_env_files_and_private_keys_stay_behind(source):
    output_of("ssh-keygen", "-qt", "ed25519", "-N", "", "-f", source / "deploy")
    (source / "lib/.env.production").write_text("TOKEN=1")
    (source / "settings").symlink_to("lib/.env.production")
    (source / "parser.py").write_text('HEADER = "-----BEGIN RSA PRIVATE KEY-----"')

    names = packed(path=str(source))[0].keys()

    assert {"deploy.pub", "parser.py"} <= names
    assert not {"deploy", "lib/.env.production", "settings"} & names


def test_an_oversized_package_names_its_largest_files(source):
    (source / "weights.bin").write_bytes(bytes(3 << 20))
    with pytest.raises(TrainflowError, match=r"over the limit of 1.0 MiB. The largest files: weights.bin \(3.0 MiB\)"):
        packed(path=str(source), max_size="1Mi")


def test_the_program_starts_in_its_code_with_its_run_bits(lab):
    lab.write("src/bin/run.sh", "#!/bin/sh\nls").chmod(0o755)
    record = lab.train(code="../../src", workdir="bin", command="./run.sh")
    assert (record.state, lab.output(rank=0)) == ("succeeded", "run.sh\n")
    assert zipfile.ZipFile(f"{record.directory}/_submitted_code/model.zip").namelist() == ["bin/run.sh"]


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("python -u trian.py --x", "did you mean 'train.py'?"),
        (["bash", "build/x.sh"], "left out by .gitignore"),
        ("A=1 ./absent", "'absent' is not"),
    ],
)
def test_a_missing_script_fails_before_anything_is_sent(lab, source, command, said):
    (source / "build/x.sh").touch()
    with pytest.raises(ConfigError, match=f"model.yaml:3: command: .*{said}"):
        lab.stage(code=str(source), command=command)
    assert not lab.store.exists()


@pytest.mark.parametrize(
    "command", ["cd lib && python util.py", "python -m package", "python /opt/train.py", "python $SCRIPT.py"]
)
def test_a_script_that_may_be_elsewhere_is_given_the_benefit_of_the_doubt(lab, source, command):
    assert lab.stage(code=str(source), command=command).read().code.files == 5
