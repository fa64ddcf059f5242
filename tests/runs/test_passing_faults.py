"""A fault that passes fails no step, and one that stays is given up on."""

import asyncio
import errno
import functools
import http.server
import itertools
import os
import time
from collections import Counter
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.beds import eventually, output_of
from tests.lab import in_background
from tests.proxy import HANG_UP, LOSE_REPLY, faulty_proxy, serving
from tests.runs.test_collection import SAVE, STEPS
from trainflow.airflow.trigger import TrainingTrigger
from trainflow.backends.local import LocalBackend
from trainflow.errors import Busy, TrainflowError, Unreachable
from trainflow.report import store_report
from trainflow.runs import retrying
from trainflow.runs.attempts import ending
from trainflow.runs.state.parts import now
from trainflow.runs.state.patient_store import check_answers
from trainflow.runs.state.run import assign
from trainflow.runs.steps import collect, promote, train
from trainflow.spec.keys.results import StoreAddress


@pytest.fixture
def clock(monkeypatch):
    """The policy's clock, on which a pause takes no time."""
    clock = SimpleNamespace(now=0.0, pauses=[])

    def sleep(seconds):
        clock.now += seconds
        clock.pauses.append(seconds)

    monkeypatch.setattr(retrying, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
    return clock


def test_pauses_grow_and_a_limit_is_not_multiplied_by_nesting(clock):
    def down():
        raise Unreachable("no answer")

    with pytest.raises(retrying.GaveUp, match=r"^no answer; gave up after 10m 00s$"):
        retrying.until_reachable(lambda: retrying.until_reachable(down, 600), 1800)

    assert 600 <= clock.now <= 630
    assert clock.pauses[0] <= 1 and 15 <= clock.pauses[-1] <= 30


def test_hours_of_copying_do_not_use_up_the_limit(clock):
    cuts = [Unreachable("cut")] * 3

    def copy():
        clock.now += 3600
        if cuts:
            raise cuts.pop()
        return "done"

    assert retrying.until_reachable(copy, retrying.STAGING_SECONDS) == "done"


@pytest.mark.parametrize("fault", [503, pytest.param(HANG_UP, marks=pytest.mark.soak)])
def test_no_step_fails_when_s3_refuses_each_request_at_first(lab, s3, s3_proxy, clock, fault):
    s3.files.pipe(f"{(bucket := s3.bucket())}/data/a", b"alpha")
    tries = Counter()

    def at_first(request):
        tries[request.method, request.path] += 1
        often = "run.json" in request.path
        return fault if tries[request.method, request.path] % (3 if often else 1000) == 1 else None

    with s3_proxy.faulty(at_first) as hit:
        record = lab.train(
            command=SAVE + "save 1; echo loss 1; cat {{ data.d }}/a",
            data={"d": {"source": f"{bucket}/data", "connection": "s3"}},
            store={"url": f"{bucket}/store", "connection": "s3"},
            checkpoints=STEPS,
            metrics={"loss": {"pattern": r"loss (\S+)", "goal": "min"}},
            promote="loss",
        )
        objection = promote.promote(lab.run)
        store_report(lab.run)

    assert (record.state, record.collected, len(record.attempts), objection) == ("succeeded", True, 1, None)
    assert "alpha" in lab.output()
    assert {"a", "w", "run.json", "best.json", "report.html"} <= {path.rpartition("/")[2] for path in hit}


@pytest.mark.soak
def test_a_job_outlives_minutes_of_503s_with_the_clients_own_retries(lab, s3):
    gate = lab.folder / "go"
    with s3.behind_proxy() as (proxy, lab.credentials.connections["s3"]):
        run, result = lab.start(
            command=SAVE + f"save 1; echo up; until [ -e {gate} ]; do sleep .1; done; save 2",
            checkpoints={**STEPS, "collect_every": "1s"},
            store={"url": s3.bucket(), "connection": "s3"},
        )
        lab.await_output("up")
        with proxy.outage():
            time.sleep(120)
        assert not result.done() and run.read().live_job
        gate.touch()
        record = result.result(120)

    assert (record.state, record.checkpoint.step, len(record.attempts)) == ("succeeded", 2, 1)


def test_an_update_whose_reply_is_lost_opens_one_attempt(lab, s3, s3_proxy, clock):
    run, puts = lab.stage(command="true", store={"url": s3.bucket(), "connection": "s3"}), itertools.count()

    with s3_proxy.faulty(
        lambda request: ("If-Match" in request.headers and next(puts) % 2 == 0 and LOSE_REPLY) or None
    ) as hit:
        record = lab.drive(run)

    assert (record.state, len(record.attempts), len(hit) > 3) == ("succeeded", 1, True)


def test_a_change_whose_reply_is_lost_is_made_once(lab, s3, s3_proxy):
    store = lab.stage(command="true", store={"url": s3.bucket(), "connection": "s3"}).store
    faults = iter([LOSE_REPLY, None] * 2)

    with s3_proxy.faulty(lambda request: next(faults, None) if request.method == "PUT" else None) as hit:
        for _ in range(2):  # The first makes the object, and the second replaces it.
            store.update("tally", lambda old: (old or b"") + b"|")

    assert (store.read("tally"), len(hit)) == (b"||", 2)


def test_a_store_that_stays_down_is_given_up_on_once(lab, s3, s3_proxy, clock):
    run = lab.stage(command="true", store={"url": s3.bucket(), "connection": "s3"})
    with s3_proxy.outage():
        check_answers(run.store.address, lab.credentials)
        with pytest.raises(TrainflowError, match="answered 503: a bad day; gave up after 30m"):
            run.read()
        with pytest.raises(Busy):
            run.set(error="the store is down")
    assert clock.now < retrying.STORE_SECONDS + 60
    with s3_proxy.outage(HANG_UP), pytest.raises(TrainflowError, match=r"cannot reach s3://.*gave up after 1m"):
        check_answers(StoreAddress(url="s3://wrong", connection="s3"), lab.credentials)


@pytest.mark.parametrize("call", ["open", "os.replace", "os.listdir", "os.stat"])
def test_stale_handles_in_a_store_or_a_source_on_disk_are_waited_out(lab, clock, monkeypatch, call):
    lab.write("data/a", "alpha")
    real, seen = {"open": open, "os.replace": os.replace, "os.listdir": os.listdir, "os.stat": os.stat}[call], set()
    where = str(lab.folder / "data") if call == "os.stat" else (str(lab.store), str(lab.folder / "data"))

    def stale_at_first_double(*args, **kwargs):
        path = str(args[call == "os.replace"]) if args else ""
        if path.startswith(where) and not path.endswith((".tmp", ".part")) and Path(path).name not in seen:
            seen.add(Path(path).name)
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(*args, **kwargs)

    monkeypatch.setattr(call if "." in call else "builtins.open", stale_at_first_double)
    data = {"d": {"source": "../../data", "optional": True}}
    record = lab.train(command=SAVE + "save 1; cat {{ data.d }}/a", data=data, checkpoints=STEPS)

    assert (record.state, record.collected, bool(seen)) == ("succeeded", True, True)


@pytest.mark.parametrize("fault", [429, 503, HANG_UP])
def test_web_and_git_servers_are_waited_for(lab, clock, fault):
    lab.write("www/a.txt", "alpha")
    git = functools.partial(output_of, "git", "-C", lab.write("www/repo/run.sh", "true").parent)
    git("init", "-q")
    git("add", ".")
    git("-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-qm", "first")
    git("update-server-info")

    class Files(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *args):
            super().__init__(*args, directory=lab.folder / "www")

    with serving(Files) as server, faulty_proxy(server.server_port) as proxy:
        tries = Counter()

        def at_first(request):
            tries[top := request.path.split("/")[1]] += 1
            return fault if tries[top] <= 3 else None

        with proxy.faulty(at_first):
            run = lab.stage(command="true", data={"d": f"{proxy.url}/a.txt"}, code={"git": f"{proxy.url}/repo/.git"})

    assert (Path(run.read().data["d"].path).read_text(), run.read().code.files) == ("alpha", 1)


@pytest.fixture(params=["submit", "hosts_for"])
def full(request, monkeypatch):
    """The local back end has no room for as long as this list holds anything. Each refusal takes one item."""
    refusals, real = [None] * 1000, getattr(LocalBackend, request.param)

    def full_cluster_double(*args):
        if refusals:
            refusals.pop()
            raise Busy("the limit on submitted jobs is reached")
        return real(*args)

    monkeypatch.setattr(LocalBackend, request.param, full_cluster_double)
    monkeypatch.setattr(retrying, "pause_for_room", lambda _: 0.05)
    return refusals


def test_a_full_cluster_is_waited_for_without_using_up_restarts(lab, full, caplog):
    del full[5:]
    record = lab.train(command="true", recovery={"restarts": 0, "max_attempts": 1})

    assert (record.state, len(record.attempts), record.waiting) == ("succeeded", 1, None)
    assert caplog.text.count("the limit on submitted jobs is reached; waited") == 5


def test_the_wait_for_room_is_left_to_the_triggerer(lab, full):
    run = lab.stage(command="true")
    watch = train.advance(run, owner := train.take_over(run, 0))
    trigger = TrainingTrigger(watch.model_dump_json(), {"owner": owner})

    async def fire_and_kill():
        event = await anext(trigger.run())
        await trigger.on_kill()  # As when the task is cleared.
        return event.payload

    assert asyncio.run(fire_and_kill()) == {"owner": owner}
    assert time.time() >= watch.submit_at
    full.clear()
    assert [attempt.cause for attempt in lab.drive(run, generation=1).attempts] == ["completed"]


def test_a_run_that_waits_for_room_can_be_cancelled(lab, full):
    run, result = lab.start(command="true")
    eventually(lambda: run.read().waiting)
    in_background(lambda: ending.cancel(run)).result(60)
    record = result.result(60)

    assert (record.state, record.waiting, "trainflow cancel" in record.error) == ("cancelled", None, True)
    assert {attempt.cause for attempt in record.attempts} <= {"cancelled"}


def test_the_wait_for_room_has_a_limit(lab, full):
    run = lab.stage(command="true")
    train.advance(run, owner := train.take_over(run, 0))
    run.update(lambda record: assign(record.waiting, since=now() - timedelta(days=4)))

    with pytest.raises(TrainflowError, match="jobs is reached; gave up after 72h"):
        train.advance(run, owner)
    assert "gave up after 72h" in collect.collect(run).error
    full.clear()
    assert lab.drive(run, generation=1).state == "succeeded"
