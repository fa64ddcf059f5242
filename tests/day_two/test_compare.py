"""What differs between runs."""

import json
import shutil
import subprocess
from pathlib import Path

from tests.day_two import COUNTING, edit_code, scored
from trainflow.runs.state.parts import EnvironmentRecord


def test_every_kind_of_difference_is_named_and_the_diff_is_one_that_git_applies(lab):
    for name, content in {"gone.py": "a\n", "run.sh": "x\n", "notes.txt": "one\r\n\x0ctwo", "same.py": "s\n"}.items():
        lab.write(f"code/model/{name}", content.encode())
    lab.write("data.txt", "one")
    keys = COUNTING | {"data": {"text": "../../data.txt"}, "outputs": "{{ run.id }}"}
    first = lab.train(**keys)
    lab.run.set(environment=EnvironmentRecord(key="a", python="3.11", packages={"torch": "2.1", "numpy": "2"}))
    old = shutil.copytree(lab.folder / "code/model", lab.folder / "old")
    lab.model(**keys, env={"SEED": "<b id=injected>"})
    edit_code(lab)
    (lab.folder / "code/model/gone.py").unlink()
    (lab.folder / "code/model/run.sh").chmod(0o755)
    lab.write("code/model/notes.txt", b"one\r\n\x0cthree")
    lab.write("code/model/new/empty.py", "")
    lab.write("data.txt", "two")
    second = lab.train(given={"steps": 2})
    lab.run.set(environment=EnvironmentRecord(key="b", python="3.11", packages={"torch": "2.2", "numpy": "2"}))

    found = json.loads(lab.cli("compare", first.run_id, second.run_id[-8:], "--json").stdout)

    assert (found["params"], found["config"]) == ({"steps": [4, 2]}, {"env.SEED": [None, "<b id=injected>"]})
    assert (found["environment"], list(found["data"])) == ({"torch": ["2.1", "2.2"]}, ["text"])
    assert found["metrics"]["loss"] == [0.25, 0.5]
    subprocess.run(["git", "apply"], input=found["code"][second.run_id].encode(), cwd=old, check=True)
    assert subprocess.run(["git", "diff", "--no-index", "--exit-code", old, lab.folder / "code/model"]).returncode == 0
    page = Path(found["page"]).read_text()
    assert (page.count('<path class="run-'), page.count("<svg"), "<b id=" in page, "<script" in page) == (
        4,
        2,
        False,
        False,
    )


def test_one_run_is_compared_with_the_best(lab):
    best, other = scored(lab, 1), scored(lab, 2)

    said = lab.cli("compare", "model").stdout

    assert [line.split() for line in said.splitlines()[:3]] == [
        [best.id, other.id],
        ["metrics.loss", "1", "2"],
        ["params.loss", "1", "2"],
    ]
    assert "The same: config, data, environment, code\n" in said
    assert "name a second run" in lab.cli("compare", best.id, status=2).stderr
