"""A sweep runs each trial once, as an ordinary run, and keeps its slots full."""

import itertools
import json

import pytest

from tests.beds import eventually
from tests.lab import in_background, processes_of, targets_in_ci
from trainflow.report import run_page
from trainflow.runs import retrying
from trainflow.runs.attempts import ending
from trainflow.runs.attempts.watch import Watcher
from trainflow.runs.children import Driver
from trainflow.runs.state.bookmarks import read_bookmark
from trainflow.runs.state.run import Run
from trainflow.runs.steps import collect, promote, sweep
from trainflow.runs.sweeps.outcome import trial_run
from trainflow.runs.sweeps.trials import Trials

SAVES = "echo loss {{ params.x }}; echo {{ params.x }} > {{ output_dir }}/step-1"


def keys(values, first="true", **sweep):
    return {
        "params": {"x": 100, "note": "plain"},
        "command": f"{first}; {SAVES}",
        "checkpoints": {"pattern": "step-{step}"},
        "metrics": {"loss": {"pattern": r"(?:step (?P<step>\d+) )?loss (\S+)", "goal": "min"}},
        "sweep": {"params": {"x": values}, "parallel": 2, **sweep},
    }


def states(record):
    return {trial.params["x"]: trial.state for trial in record.trials}


def records(lab, record):
    return [trial_run(lab.run, trial).read() for trial in record.trials]


def gate(lab, name="go"):
    return f"echo waiting; until [ -e {lab.folder}/{name} ]; do sleep .1; done"


def await_waiting(lab, run, count):
    trials = eventually(lambda: (found := run.read().trials[:count]) and len(found) == count and found)
    for trial in trials:
        eventually(trial_run(run, trial).exists)
        lab.await_output("waiting", trial_run(run, trial))
    return trials


@targets_in_ci("local", "slurm")
def test_trials_share_what_was_staged_and_only_the_best_evaluated_one_is_promoted(lab, target):
    lab.write("base", "7")
    evaluation = {
        "command": "echo score $(( $(cat {{ checkpoint }}) * $(cat {{ data.made }}/n) % 10 ))",
        "metrics": {"score": {"pattern": r"score (\S+)", "goal": "max"}},
    }
    more = {"data": {"base": "../../base"}, "preprocess": {"made": "cp {{ data.base }} {{ output_dir }}/n"}}

    record = lab.sweep(**keys([2, 4, 6]), **more, evaluate=evaluation, promote="score")

    assert (record.error, record.state, record.best.params) == (None, "succeeded", {"x": 4, "note": "plain"})
    assert sorted(trial.metrics["score"] for trial in record.trials) == [2, 4, 8]
    assert all(each.data == record.data and each.result.step == 1 for each in records(lab, record))
    assert sum(each["config"]["stage"]["makes"] == "made" for each in lab.stage_records()) == 1
    assert read_bookmark(lab.run.store, "model", "latest")["run_id"] == record.best.run_id
    assert promote.promote(promote.candidate(lab.run)) is None
    assert read_bookmark(lab.run.store, "model", "best")["checkpoint"]["path"] == record.result.path
    assert [each.run_id for each in records(lab, record) if each.promotion] == [record.best.run_id]


def test_a_slot_is_filled_again_while_another_trial_still_runs(lab):
    first_is_slow = f"if mkdir {lab.folder}/first; then {gate(lab)}; fi"
    run = lab.stage_sweep(**keys([1, 2, 3, 4], first_is_slow))
    end = in_background(lambda: lab.drive_sweep(run))

    eventually(lambda: sorted(states(run.read()).values()) == ["running", *["succeeded"] * 3])
    lab.write("go", "")

    spans = [(each.attempts[0].submitted_at, each.attempts[0].ended_at) for each in records(lab, end.result(60))]
    assert max(sum(start <= moment < stop for start, stop in spans) for moment, _ in spans) == 2


def test_parallel_trials_get_different_hosts_where_no_scheduler_chooses(lab, slurm_bed):
    lab.cluster(slurm_bed.hosts(), slurm_bed.connection)
    hosts = [each.attempts[0].hosts for each in records(lab, lab.sweep(**keys([1, 2])))]
    assert sorted(hosts) == [("n1",), ("n2",)]


def test_a_swept_param_may_choose_the_data_and_a_steps_input_and_an_edit_changes_no_trial(lab):
    for name in "ab":
        lab.write(name, name)
    model = keys([1, 2], "cat {{ data.made }}/*", parallel=4) | {"data": {"d": "../../{{ params.note }}"}}
    model["sweep"]["params"]["note"] = ["a", "b"]
    run = lab.stage_sweep(**model, preprocess={"made": "cp {{ data.d }} {{ output_dir }}"})
    lab.write("configs/models/model.yaml", "broken: [")

    record = lab.drive_sweep(run)

    printed = [lab.output(trial_run(run, trial), rank=0) for trial in record.trials]
    assert sorted(printed) == [f"{note}loss {x}\n" for note, x in itertools.product("ab", "12")]
    assert [len(each["attempts"]) for each in lab.stage_records()] == [1, 1]


def test_a_trial_recovers_by_itself_and_one_that_fails_is_recorded_and_the_sweep_goes_on(lab):
    first = "case {{ params.x }}$TRAINFLOW_ATTEMPT in 1?) echo too small; exit 1;; 21) kill -9 $$;; esac"
    model = keys([1, 2, 3, 4], first)
    model["command"] = model["command"].replace("echo loss", "[ {{ params.x }} = 4 ] || echo loss")

    record = lab.sweep(**model)

    assert (record.state, record.best.params["x"]) == ("succeeded", 2)
    assert states(record) == {1: "failed", 2: "succeeded", 3: "succeeded", 4: "failed"}
    errors = {trial.params["x"]: trial.error for trial in record.trials}
    assert ("| too small" in errors[1], "no number for loss" in errors[4]) == (True, True)
    assert len(trial_run(lab.run, record.best).read().attempts) == 2


def test_it_stops_when_its_first_trials_all_fail_and_a_clear_tries_them_again(lab):
    record = lab.sweep(**keys(list(range(7)), f"cat {lab.folder}/fixed", parallel=1))

    assert (record.state, list(states(record).values())) == ("failed", ["failed"] * 4)
    assert ("the first 4 trials failed" in record.error, "No such file" in record.error) == (True, True)
    assert read_bookmark(lab.run.store, "model", "latest") is None
    lab.write("fixed", "")
    again = lab.drive_sweep(lab.run, generation=1)
    assert (again.state, again.error, states(again)) == ("succeeded", None, dict.fromkeys(range(7), "succeeded"))


@targets_in_ci("local", "slurm")
def test_each_wait_can_be_left_to_the_triggerer_and_each_crash_to_another_worker(lab, target):
    reference = lab.stage_sweep(**keys([1, 2, 3], "sleep 1")).reference
    for tries in itertools.count():
        run = Run.at(reference, lab.credentials)
        sweep.begin(run, driver := Driver.new())
        if (watches := sweep.advance(Trials(run, driver), stay=False)) is None:
            break
        assert (1 <= len(watches) <= 2, tries < 50) == (True, True)
        watchers = [Watcher(watch, lab.credentials) for watch in watches]
        eventually(lambda watchers=watchers: None in [watcher.poll() for watcher in watchers])

    record = collect.collect(run)
    assert (tries > 1, states(record)) == (True, dict.fromkeys([1, 2, 3], "succeeded"))
    assert [len(each.attempts) for each in records(lab, record)] == [1, 1, 1]
    assert len(list(lab.store.glob("model/runs/*"))) == 4


def test_cancelling_a_trial_spares_the_sweep_and_cancelling_the_sweep_stops_every_trial(lab):
    run = lab.stage_sweep(**keys([1, 2, 3, 4, 5], gate(lab)))
    end = in_background(lambda: lab.drive_sweep(run))
    ending.cancel(trial_run(run, await_waiting(lab, run, 2)[0]))
    await_waiting(lab, run, 3)

    assert f"{run.id} is cancelled" in lab.cli("cancel", "model").stdout

    record = end.result(60)
    assert (record.state, record.best, list(states(record).values())) == ("cancelled", None, ["cancelled"] * 3)
    assert [pid for trial in record.trials for pid in processes_of(trial.run_id)] == []
    assert all(each.collected for each in records(lab, record))


@targets_in_ci("local", "kubernetes")
def test_a_trial_whose_curve_is_poor_is_stopped_and_keeps_its_checkpoint(lab, target):
    curve = (
        "touch {{ output_dir }}/step-0; for step in 1 2 3 4; do echo step $step loss {{ params.x }}; done;"
        "[ {{ params.x }} -lt 50 ] || sleep 600"
    )
    model = keys([1, 2, 3, 99], curve, prune=True, parallel=4)

    record = lab.sweep(**model | {"command": model["command"].replace("echo loss", "echo step 20 loss")})

    assert states(record).items() >= {1: "succeeded", 2: "succeeded", 99: "pruned"}.items()
    pruned = next(each for each in records(lab, record) if each.params["x"] == 99)
    assert (pruned.state, pruned.collected, pruned.checkpoint.step) == ("pruned", True, 0)
    assert pruned.error.startswith("pruned at step 4: its best loss was 99, and the median of ")
    assert (record.state, record.best.params["x"], processes_of(pruned.run_id)) == ("succeeded", 1, [])


@pytest.mark.parametrize("values", [[3, 1, 2], {"minimum": 1, "maximum": 1000, "log": True}])
def test_the_page_has_the_ranking_every_curve_and_each_param_against_the_metric(lab, values):
    model = keys(values, trials=3, seed=1)
    model["sweep"]["params"]["note"] = ["<b id=injected>"]
    record = lab.sweep(**model)

    page = run_page(lab.run, "/trainflow")

    by_rank = sorted(record.trials, key=lambda trial: trial.params["x"])
    places = [page.index(f'href="/trainflow/runs/model/{trial.run_id}"') for trial in by_rank]
    assert (places == sorted(places), "<b id=injected>" in page) == (True, False)
    assert (page.count('<path class="curve '), page.count('<path class="point ')) == (3, 6)
    assert all(f'aria-label="{title}"' in page for title in ("loss by step", "loss by x", "loss by note"))
    assert json.loads((lab.store / lab.run.path / "model.json").read_text())["format"] == 1


@pytest.mark.soak
def test_a_sweep_with_stages_keeps_its_record_straight_on_s3(lab, s3):
    lab.credentials.connections["s3"] = s3.connection
    stages = {
        "preprocess": {"made": "echo {{ params.x > 2 }} > {{ output_dir }}/a"},
        "evaluate": "cat {{ checkpoint }}",
    }

    record = lab.sweep(**keys([1, 2, 3, 4], parallel=4), **stages, store={"url": s3.bucket(), "connection": "s3"})

    assert (states(record), s3.files.cat(record.result.path)) == (dict.fromkeys([1, 2, 3, 4], "succeeded"), b"1\n")
    assert len({each.data["made"].origin for each in records(lab, record)}) == 2


def test_a_step_that_fails_for_one_value_fails_only_that_trial_whichever_comes_first(lab):
    steps = {
        "same": "touch {{ output_dir }}/a",
        "own": f"mkdir {lab.folder}/first && exit 1; touch {{{{ output_dir }}}}/{{{{ params.x }}}}",
    }
    steps["later"] = "ls {{ data.own }} > {{ output_dir }}/list"

    record = lab.sweep(**keys([1, 2], parallel=1), preprocess=steps)

    assert (record.state, list(states(record).values()), list(record.data)) == (
        "succeeded",
        ["failed", "succeeded"],
        ["same"],
    )


@pytest.mark.soak
def test_a_store_that_is_away_for_longer_than_its_limit_ends_no_trial(lab, s3, s3_proxy, monkeypatch):
    model = keys([1, 2], f"echo loss 5; {gate(lab)}", prune=True)
    run = lab.stage_sweep(**model, store={"url": s3.bucket(), "connection": "s3"})
    end = in_background(lambda: lab.drive_sweep(run))
    await_waiting(lab, run, 2)

    with s3_proxy.outage() as refused, monkeypatch.context() as patch:
        patch.setattr(retrying, "STORE_SECONDS", 0.1)
        eventually(lambda: len(refused) > 12)
    lab.write("go", "")

    record = end.result(120)
    assert (record.state, states(record)) == ("succeeded", {1: "succeeded", 2: "succeeded"})
