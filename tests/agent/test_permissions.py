"""What a node runs or trusts cannot be changed by other users, whatever the umask."""

import os
import stat
from pathlib import Path

import pytest

from trainflow.agent.protocol.layout import Root


@pytest.fixture
def umask_0():
    before = os.umask(0)
    yield
    os.umask(before)


@pytest.mark.usefixtures("umask_0")
@pytest.mark.parametrize("setup", [[], ["umask 0"]])
def test_under_umask_0_only_the_programs_own_files_are_world_writable(lab, setup):
    lab.write("d.txt", "data")
    program = "import os; open(os.environ['TRAINFLOW_OUTPUT_DIR'] + '/its-own', 'w')"
    record = lab.train(program=program, data={"d": "../../d.txt"}, setup=setup)

    root = Path(lab.run.config.cluster.root)
    paths = [path for path in (root, *root.rglob("*")) if not path.is_symlink()]
    assert (record.error, {"agent.pyz", "launch.json", "train.py"} - {path.name for path in paths}) == (None, set())
    assert [path.name for path in paths if path.stat().st_mode & stat.S_IWOTH] == ["its-own"]


def test_code_that_was_changed_in_the_cache_is_not_run(lab):
    run = lab.stage(program="print('trained')")
    archive = Path(Root(run.config.cluster.root).tree(run.read().code.tree), "model.zip")
    archive.chmod(0o644)
    archive.write_bytes(archive.read_bytes() + b"\0")

    assert "model.zip is not the code that was packaged" in lab.drive(run).error
