"""Stores as each release wrote them. They are never regenerated: every later release must open them whole."""

import json
import shutil
from pathlib import Path

import pytest

from trainflow.runs.listing import find_run


@pytest.mark.parametrize("written", sorted(Path(__file__).parent.glob("format-*")), ids=lambda path: path.name)
def test_a_stored_run_can_be_listed_shown_and_built_on(lab, written):
    shutil.copytree(written, lab.store)

    (record,) = json.loads(lab.cli("runs", "--json").stdout)
    lab.train("kept", command="cat {{ start_from }}", start_from="best")

    assert (record["state"], record["metrics"], record["checkpoint"]["step"]) == ("succeeded", {"loss": 0.5}, 3)
    assert lab.output(rank=0) == "weights\n"
    assert lab.cli("logs", record["run_id"]).stdout == "[rank 0] loss 0.5\n"
    assert "<svg" in Path(lab.cli("report", record["run_id"], "--no-open").stdout.strip()).read_text()
    assert find_run([lab.run.store], record["run_id"], lab.credentials).config.params == {"steps": 3}
