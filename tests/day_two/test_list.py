"""The catalog of runs, and how their list is filtered and sorted."""

import pytest

from tests.day_two import SCORED
from trainflow.artifacts.store import open_store
from trainflow.report.listing import Selection, listing_values
from trainflow.report.templating import plain
from trainflow.runs.state.catalog import Catalog, Summary, mark_changed


def test_the_catalog_follows_every_change_and_reads_only_what_may_have_changed(lab, store, monkeypatch):
    lab.train(store=store, **SCORED)
    ended, opened, read = lab.run, open_store(lab.run.store.address, lab.credentials), []
    original = opened.read
    monkeypatch.setattr(opened, "read", lambda path: read.append(path) or original(path))

    def look(everywhere=False):
        read.clear()
        (catalog := Catalog(opened, everywhere)).save()
        return {run.run_id: run.state for run in catalog.runs}, sum(path.endswith("run.json") for path in read)

    assert look() == ({ended.id: "succeeded"}, 1)
    assert look() == ({ended.id: "succeeded"}, 0)
    live = lab.stage()
    assert look() == look() == ({ended.id: "succeeded", live.id: "running"}, 1)
    lab.drive(live)
    late = Catalog(opened, False)
    ended.set(state="failed")
    assert look() == ({ended.id: "failed", live.id: "succeeded"}, 2)
    late.save()
    assert look() == ({ended.id: "failed", live.id: "succeeded"}, 0)
    opened.write("model/runs/older-release/run.json", b"[")
    opened.remove(live.path)
    mark_changed(opened, "model", live.id)
    assert look(everywhere=True)[0] == {ended.id: "failed", "older-release": "damaged"}
    opened.write(".catalog/runs.json", b"rotten")
    assert look()[0] == {ended.id: "failed", "older-release": "damaged"}


RUNS = [
    Summary(
        "bert",
        "a",
        "succeeded",
        "hpc",
        "2026-01-01T00:00:00Z",
        params={"lr": 0.1, "opt": "adam"},
        metrics={"loss": 10.0},
    ),
    Summary(
        "bert",
        "b",
        "failed",
        "k8s",
        "2026-01-01T00:00:00.5Z",
        params={"lr": 1e-5, "opt": "plain sgd"},
        metrics={"loss": None},
    ),
    Summary(
        "bert",
        "c",
        "succeeded",
        "hpc",
        "2026-01-03T00:00:00Z",
        params={"lr": "auto"},
        metrics={"loss": 9.0},
        promotion="waiting for approval",
    ),
    Summary("vit", "d", "running", "hpc", "2026-01-04T00:00:00Z", params={"state": True, "seed": 2**60 + 1}),
]


@pytest.mark.parametrize(
    ("selection", "shown"),
    [
        ({}, "dcba"),
        ({"sort": "loss"}, "cadb"),
        ({"sort": "-metrics.loss"}, "acdb"),
        ({"sort": "lr"}, "bacd"),
        ({"q": "lr=0.00001"}, "b"),
        ({"q": "lr>=1e-2 cluster=hpc"}, "a"),
        ({"q": "loss<9.5"}, "c"),
        ({"q": "'opt=plain sgd'"}, "b"),
        ({"q": "ADAM"}, "a"),
        ({"q": "params.state=true"}, "d"),
        ({"q": f"seed={2**60}"}, ""),
        ({"q": "started>2026-01-02 model!=vit"}, "c"),
        ({"q": "started=2026-01-01"}, "ba"),
        ({"q": "started>2025 'started<=2026-01-03 00:00'"}, "cba"),
        ({"state": "best"}, "a"),
        ({"state": "pending"}, "c"),
        ({"state": "failed", "page": 2}, ""),
    ],
)
def test_runs_are_filtered_and_sorted_by_their_params_and_metrics(selection, shown):
    values = listing_values(RUNS, Selection(**selection), lambda models: {"a"})
    assert ("".join(run.run_id for run in values["rows"]), values["mistake"]) == (shown, None)


def test_a_wrong_filter_says_what_was_meant():
    assert listing_values(RUNS, Selection(q="los<1"), set)["mistake"] == "No run has 'los'; did you mean 'loss'?"


def test_a_log_is_shown_as_a_terminal_would_leave_it():
    assert plain("\x1b[1;31mred\x1b[0m\0\r\n 10%\r100%\n\x1b]0;title\x07\tend") == "red\n100%\n\tend"
