"""A run whose attempts are on different clusters, runs that have child runs, and records from a newer release."""

import asyncio
import json

import pytest

from tests.beds import eventually
from tests.lab import processes_of
from trainflow.airflow.trigger import TrainingTrigger
from trainflow.errors import TrainflowError
from trainflow.runs.attempts import ending
from trainflow.runs.state.bookmarks import read_bookmark
from trainflow.runs.state.run import Run
from trainflow.runs.steps import stage, train
from trainflow.runs.steps.prepare import open_child, prepare

SAVES_THEN_FAILS_ONCE = """\
echo "attempt $TRAINFLOW_ATTEMPT read $(cat "{{ resume_from }}" 2>/dev/null)"
echo "weights $TRAINFLOW_ATTEMPT" > {{ output_dir }}/step-$TRAINFLOW_ATTEMPT
[ $TRAINFLOW_ATTEMPT != 1 ]
"""


def ready(lab, run):
    prepare(run, lab.project.store_of)
    stage.stage_data(run)
    return run


def test_each_attempt_is_found_on_its_own_cluster(lab):
    for name in ("second", "first"):
        lab.cluster({"type": "local", "root": str(lab.folder / name)}, name=name)
    keys = {"command": SAVES_THEN_FAILS_ONCE, "checkpoints": {"pattern": "step-{step}"}, "recovery": {"restarts": 0}}
    assert lab.train(**keys).state == "failed"
    moved = lab.project.model("model").resolve({"cluster": "second"}, lab.run.config.run)
    lab.run.update(lambda record: record.freeze(moved))
    run = ready(lab, Run.at(lab.run.reference, lab.credentials))

    record = lab.drive(run, generation=1)

    assert (record.state, [attempt.cluster for attempt in record.attempts]) == ("succeeded", ["first", "second"])
    folders = [run.workspace(attempt).job(attempt).path for attempt in record.attempts]
    assert folders == [f"{lab.folder}/first/runs/{run.id}/attempts/1", f"{lab.folder}/second/runs/{run.id}/attempts/2"]
    expected = "[rank 0] attempt 1 read \n[rank 0] attempt 2 read weights 1\n"
    for collected in (True, False):  # From the store, and then from the two clusters.
        run.set(collected=collected)
        assert "".join(line for line in lab.output(run).splitlines(True) if "[rank" in line) == expected


def child_of(lab, parent, name, **params):
    return open_child(parent, name, lambda stamp: lab.project.model("model").resolve(params, stamp))


def test_a_child_is_opened_once_trains_by_itself_and_leaves_latest_alone(lab):
    parent = lab.stage(command="echo {{ params.size }}", params={"size": 1})
    small, large = child_of(lab, parent, "small", size=2), child_of(lab, parent, "large", size=3)

    assert child_of(lab, parent, "small", size=2).id == small.id
    assert {name: run.id for name, run in parent.children().items()} == {"small": small.id, "large": large.id}
    record = lab.drive(ready(lab, large))
    assert (record.state, record.parent, lab.output(large, rank=0)) == ("succeeded", parent.id, "3\n")
    assert read_bookmark(parent.store, "model", "latest") is None


def test_cancelling_a_run_stops_its_children(lab):
    parent = lab.stage(command="echo up; sleep 600")
    child = ready(lab, child_of(lab, parent, "only"))
    train.advance(child, train.take_over(child, 0))
    lab.await_output("up", child)

    ending.cancel(parent)

    assert (parent.read().state, child.read().state) == ("cancelled", "cancelled")
    eventually(lambda: not processes_of(child.id), 20)


@pytest.mark.parametrize("key", ["sweep", "recovery.spares", "launcher.type"])
def test_a_configuration_frozen_by_a_newer_release_is_refused_by_name(lab, key):
    run = lab.stage(command="true")
    path = lab.store / run.path / "run.json"
    document = json.loads(path.read_text())
    section, _, name = key.rpartition(".")
    model = document["config"]["model"]
    (model[section] if section else model)[name] = "from-the-future"
    path.write_text(json.dumps(document))

    with pytest.raises(TrainflowError, match=rf"run\.json: .* 'model\.{key}' .* newer release .* upgrade trainflow"):
        train.take_over(Run.at(run.reference, lab.credentials), 0)
    assert "upgrade trainflow" in lab.cli("logs", run.id, "--rank", 1, status=1).stderr
    assert run.id in lab.cli("runs").stdout


def test_a_trigger_says_so_when_a_newer_worker_has_deferred_to_it(lab):
    run = lab.stage(command="true")
    watch = train.advance(run, train.take_over(run, 0)).model_dump(mode="json")
    watch["cluster"]["teleport"] = True

    with pytest.raises(TrainflowError, match=r"'cluster\.teleport' .* upgrade trainflow"):
        asyncio.run(anext(TrainingTrigger(json.dumps(watch), {}).run()))
