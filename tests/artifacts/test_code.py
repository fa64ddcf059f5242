import io
import os
import shutil
import zipfile

import pytest

from tests.beds import output_of
from trainflow.artifacts.code import build_package
from trainflow.errors import ConfigError, TrainflowError
from trainflow.runs.cautions import cautions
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


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("python trian.py", "'trian.py' is not in the code; did you mean 'train.py'?"),
        ("cd $SLURM_SUBMIT_DIR\nsrun torchrun --nnodes 2 --standalone \\\n  trian.py", "'trian.py' is not"),
        ("python train.py\npython -u util.py | tee log", "did you mean 'lib/util.py'?"),
        ("cd lib\npython util.py", None),
        ("echo 'print(1)' >made.py\npython made.py", None),
        ("# python old.py\npython -m tool --config other.py", None),
        ("git clone $URL other\npython other/train.py", None),
    ],
)
def test_a_script_that_any_line_starts_is_looked_for(lab, source, script, said):
    found = cautions(lab.resolve(code=str(source), launcher="script", command=f"#!/bin/bash\n{script}\n"))
    assert [said in each for each in found] == [True] if said else found == []


def test_validate_warns_of_such_a_script_and_passes(lab, source):
    lab.model(code=str(source), launcher="script", command="#!/bin/bash\npython trian.py\n")
    assert "warning: configs/models/model.yaml:4: command: 'trian.py' is not" in lab.cli("validate").stderr


@pytest.mark.parametrize("in_git", [False, True])
def test_ignored_files_are_packed_when_included_unless_excluded_or_secret(request, source, in_git):
    if in_git:
        request.getfixturevalue("repository")
    for name in ("build/y", "build/.env"):
        (source / name).write_text("made")

    files, summary = packed(path=str(source), include=["./build"], exclude=["build/x"])

    assert ([name for name in files if name.startswith(("build", "run"))], summary.dirty) == (["build/y"], in_git)
    with pytest.raises(TrainflowError, match=r"no file matches '\*\.so' of code\.include"):
        packed(path=str(source), include=["build/", "*.so"])


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_an_archive_can_be_the_code(lab, source, kind):
    lab.write("repo/src/go.sh", "#!/bin/sh\nls build").chmod(0o755)
    lab.write("repo/src/.venv/bin/activate", "").with_name("python").symlink_to("/bin/sh")
    lab.write("repo/src/data/large", "x" * 5000)
    archive = shutil.make_archive(lab.folder / "model", kind, source)
    assert "go.sh" in packed(path=archive, max_size="1Ki", exclude=["data/"])[0]

    assert (lab.train(code=archive, command="./go.sh").error, lab.output(rank=0)) == (None, "x\n")
    with pytest.raises(ConfigError, match=r"did you mean 'go\.sh'"):
        lab.stage(code=archive, command="./og.sh")
    with pytest.raises(TrainflowError, match="over the limit of 10 B"):
        packed(path=archive, max_size="10B")


def test_a_file_that_changes_while_it_is_packed_is_an_error(source, monkeypatch):
    write = zipfile.ZipFile.writestr
    monkeypatch.setattr(
        zipfile.ZipFile, "writestr", lambda *args: [write(*args), (source / "train.py").write_text("o")]
    )

    with pytest.raises(TrainflowError, match=r"train\.py changed while it was being copied"):
        packed(path=str(source))


def new_repository(lab, name):
    git(lab.write(f"{name}/{name}.py", name).parent, "init", "--initial-branch=main")
    git(lab.folder / name, "add", ".")
    git(lab.folder / name, "commit", "-m", "first")
    return lab.folder / name


def add_submodule(repository, other, path):
    git(repository, "-c", "protocol.file.allow=always", "submodule", "add", f"../{other.name}", path)
    git(repository, "commit", "-m", "a submodule")


def test_submodules_are_fetched_and_one_that_is_missing_is_named(lab, repository):
    add_submodule(outer := new_repository(lab, "outer"), inner := new_repository(lab, "inner"), "deep")
    add_submodule(repository, outer, "src/vendor")
    git(lab.folder, "clone", repository, "clone")

    assert packed(git=str(repository), path="src")[0]["vendor/deep/inner.py"] == "inner"
    assert "inner.py" in packed(git=str(repository), path="src/vendor/deep")[0]
    for path, name in (("clone/src", "vendor"), ("repo", "src/vendor/deep"), ("clone/src/vendor", ".*/vendor")):
        with pytest.raises(TrainflowError, match=f"submodule '{name}' is not checked out; run 'git submodule update"):
            packed(path=str(lab.folder / path))
    assert "train.py" in packed(path=str(lab.folder / "clone/src"), exclude=["vendor"])[0]
    shutil.rmtree(inner)
    with pytest.raises(TrainflowError, match=r"cannot fetch the submodule 'deep'.*code\.exclude"):
        packed(git=str(repository))
    assert "vendor/outer.py" in packed(git=str(repository), path="src", exclude=["deep/"])[0]
    assert "util.py" in packed(git=str(repository), path="src/lib")[0]


def test_lfs_files_are_fetched_or_refused_by_name(lab, source, repository, monkeypatch, caplog):
    if not shutil.which("git-lfs"):
        pytest.skip("git-lfs is not installed")
    git(source, "lfs", "install", "--local")
    git(source, "lfs", "track", "*.vocab")
    (source / "lib/bpe.vocab").write_text(words := "word " * 400)
    git(source, "add", ".")
    git(source, "commit", "-m", "a large file")
    monkeypatch.setenv("GIT_LFS_SKIP_SMUDGE", "1")
    git(lab.folder, "clone", repository, "clone")

    assert packed(git=str(repository), path="src")[0]["lib/bpe.vocab"] == words
    assert packed(path=str(lab.folder / "clone")) and "pointer for src/lib/bpe.vocab; run 'git lfs pull'" in caplog.text
    with pytest.raises(TrainflowError, match=r"largest files: src/lib/bpe\.vocab \(2\.0 KiB\)"):
        packed(git=str(repository), max_size="1Ki")
    shutil.rmtree(repository / ".git/lfs/objects")
    with pytest.raises(TrainflowError, match=r"cannot fetch 'src/lib/bpe\.vocab' from Git LFS"):
        packed(git=str(repository))
    (lab.folder / "bin").mkdir()
    (lab.folder / "bin/git").symlink_to(shutil.which("git"))
    for name, value in {"PATH": lab.folder / "bin", "GIT_CONFIG_NOSYSTEM": 1, "HOME": lab.folder}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(TrainflowError, match=r"'src/lib/bpe\.vocab' is kept in Git LFS; install git-lfs"):
        packed(git=str(repository))
    assert "src/train.py" in packed(git=str(repository), exclude=["*.vocab"])[0]
