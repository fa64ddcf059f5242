"""Stores and cluster roots as each release wrote them. Never regenerated: every later release must open them whole."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import trainflow
from trainflow.admin.comparing import compare
from trainflow.admin.listing import find_run, runs_in
from trainflow.artifacts.store import open_store
from trainflow.runs.state.best import read_history
from trainflow.runs.state.catalog import Catalog
from trainflow.runs.steps import promote
from trainflow.spec.config import default_store

HERE = Path(__file__).parent


@pytest.mark.parametrize("written", sorted(HERE.glob("format-*")), ids=lambda path: path.name)
def test_a_stored_run_can_be_listed_shown_and_built_on(lab, written):
    shutil.copytree(written, lab.store)

    (record,) = json.loads(lab.cli("runs", "--json").stdout)
    lab.train("kept", command="cat {{ start_from }}", start_from="best")

    assert (record["state"], record["metrics"], record["checkpoint"]["step"]) == ("succeeded", {"loss": 0.5}, 3)
    assert lab.output(rank=0) == "weights\n"
    assert lab.cli("logs", record["run_id"]).stdout == "[rank 0] loss 0.5\n"
    assert "<svg" in Path(lab.cli("report", record["run_id"], "--no-open").stdout.strip()).read_text()
    assert find_run([lab.run.store], record["run_id"], lab.credentials).config.params == {"steps": 3}


@pytest.mark.parametrize("written", sorted(HERE.glob("format-*")), ids=lambda path: path.name)
def test_a_stored_run_can_be_fetched_resumed_replaced_and_made_the_best_again(lab, written):
    shutil.copytree(written, lab.store)
    lab.model("kept", command="cat {{ resume_from }}", checkpoints={"pattern": "step-{step}"})
    (old,) = runs_in([open_store(default_store(), lab.credentials)], lab.credentials)

    assert Path(trainflow.get("kept", store=lab.store)).read_text() == "weights\n"
    assert [run.metrics for run in Catalog(old.store, False).runs] == [{"loss": 0.5}]
    assert (promote.promote(old), promote.unannounced(old)) == (None, None)
    assert (lab.again("resume", old.read()).error, lab.output(rank=0)) == (None, "weights\n")
    assert compare([old, lab.run]).params == {"steps": [3, None]}
    for run in (lab.run, old):
        promote.promote_by_hand(run, "someone", "")
    assert [(each.run_id, bool(each.at)) for each in read_history(old.store, "kept")] == [
        (old.id, False),
        (lab.run.id, True),
        (old.id, True),
    ]


@pytest.mark.parametrize("written", sorted(HERE.glob("cluster-format-*")), ids=lambda path: path.name)
def test_a_cluster_keeps_its_cache_and_gives_up_the_run_that_was_left_on_it(lab, written):
    # An archive, since the cache relies on hard links and exact times. It was written in /srv/ex.
    subprocess.run(["tar", "--no-same-owner", "-xzf", written, "-C", lab.folder], check=True)
    (left,) = lab.store.glob("left/runs/*")
    for path in (left / "run.json", lab.configs / "clusters/box.yaml"):
        text = path.read_text().replace("/srv/ex", str(lab.folder))
        path.write_text(text.replace("/usr/bin/python3", sys.executable))

    lab.cli("collect", left.name)
    (record,) = json.loads(lab.cli("runs", "--json").stdout)
    again = lab.train("left")
    repeated = lab.train("left", {"--rerun": left.name})
    lab.cli("gc", "box")

    assert (record["state"], Path(record["checkpoint"]["path"]).read_text()) == ("succeeded", "1 2\n")
    assert lab.cli("logs", left.name).stdout == "[rank 0] 1 2\n"
    assert (repeated.error, repeated.result.files) == (None, record["result"]["files"])
    assert not (lab.folder / "root/runs" / left.name).exists()
    assert again.data["points"].tree == record["data"]["points"]["tree"]
    assert (again.state, again.data["points"].bytes, again.data["points"].bytes_sent) == ("succeeded", 8, 0)
