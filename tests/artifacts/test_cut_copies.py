"""A collection that is cut goes on where it stopped, in a folder and in a bucket."""

import contextlib
import hashlib
import multiprocessing
import os
import random
import signal

import pytest

from trainflow.artifacts.store import BucketStore, DiskStore, multipart
from trainflow.errors import Busy, Unreachable
from trainflow.runs import retrying
from trainflow.spec.keys.results import StoreAddress
from trainflow.transport.session import Session

MIB = 1 << 20
DATA = random.Random(1).randbytes(12 * MIB)


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.services)])
def address(request, lab, monkeypatch):
    if request.param == "disk":
        return {"url": str(lab.store)}
    monkeypatch.setattr(multipart, "SMALLEST_PART", 5 * MIB)
    s3 = request.getfixturevalue("s3")
    lab.credentials.connections["s3"] = s3.connection
    return {"url": s3.bucket(), "connection": "s3"}


@pytest.fixture
def store(lab, address):
    found = StoreAddress(**address)
    return BucketStore(found, lab.credentials.connection("s3")) if found.connection else DiskStore(found)


def sender(data, offsets, cut=None):
    def send(offset, write):
        offsets.append(offset)
        write(data[offset : 11 * MIB if cut else None])
        if cut:
            cut()
        return hashlib.sha256(data).hexdigest()

    return send


def hang_up():
    raise Unreachable("cut")


def test_a_cut_file_goes_on_and_a_whole_one_is_not_sent_again(store):
    offsets = []
    with pytest.raises(Unreachable):
        store.receive("run/file", len(DATA), sender(DATA, offsets, hang_up))
    assert store.read("run/file") is None

    for _ in range(2):
        assert store.receive("run/file", len(DATA), sender(DATA, offsets)) == hashlib.sha256(DATA).hexdigest()

    assert (offsets[1] >= 10 * MIB, offsets[2], store.read("run/file") == DATA) == (True, len(DATA), True)
    assert store.names("run") == ["file"]


def test_the_start_of_an_older_version_never_becomes_part_of_the_file(store):
    other = DATA[::-1]
    with pytest.raises(Unreachable, match="cut"):
        store.receive("run/file", len(DATA), sender(other, [], hang_up))

    with pytest.raises(Unreachable, match="damaged"):
        store.receive("run/file", len(DATA), sender(DATA, []))
    store.receive("run/file", len(DATA), sender(DATA, []))
    store.receive("run/file", len(DATA), sender(other, []))

    assert store.read("run/file") == other


def test_what_nobody_goes_on_with_is_discarded(store):
    offsets = []
    with pytest.raises(Unreachable):
        store.receive("run/file", len(DATA), sender(DATA, offsets, hang_up))

    store.discard_unfinished("run")
    store.receive("run/file", len(DATA), sender(DATA, offsets))

    assert offsets == [0, 0]


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_folder_whose_collector_was_killed_goes_on_too(tmp_path):
    store, offsets = DiskStore(StoreAddress(url=str(tmp_path))), []

    def copy(cut=None):
        with store.folder("save") as work:
            store.receive(f"{work}/first", len(DATA), sender(DATA, offsets))
            store.receive(f"{work}/second", len(DATA), sender(DATA, offsets, cut))

    killed = multiprocessing.get_context("fork").Process(
        target=copy, args=[lambda: os.kill(os.getpid(), signal.SIGKILL)]
    )
    killed.start()
    killed.join()
    copy()

    assert (offsets, store.names("save")) == ([len(DATA), 11 * MIB], ["first", "second"])
    assert store.read("save/second") == DATA


@pytest.mark.soak
def test_a_checkpoint_is_collected_over_a_link_that_never_carries_a_whole_file(lab, address, monkeypatch):
    ask, carried = Session.ask, [0]

    def flaky_link_double(session, request, deadline, args, kwargs):
        def receive(chunk):
            carried[0] += len(chunk)
            if carried[0] > 7 * MIB:
                carried[0] = 0
                raise Unreachable("the link is cut")
            args[-1](chunk)

        return ask(session, request, deadline, [*args[:-1], receive] if args and callable(args[-1]) else args, kwargs)

    monkeypatch.setattr(Session, "ask", flaky_link_double)
    monkeypatch.setattr(retrying, "_spread", lambda _: 0)
    monkeypatch.setattr("trainflow.artifacts.download._AT_ONCE", 1)
    command = f"cd {{{{ output_dir }}}}; mkdir step-1; tee step-1/a >step-1/b <{lab.write('weights', DATA)}"

    _, result = lab.start(command=command, checkpoints={"pattern": "step-{step}"}, store=address)

    assert result.result(90).checkpoint.files == dict.fromkeys("ab", hashlib.sha256(DATA).hexdigest())


@pytest.mark.parametrize("size", [1, 300 << 30, 400 << 30, 5 << 40])
def test_any_file_that_s3_can_hold_fits_its_limits_on_parts(size):
    assert size / 10_000 < multipart.part_size(size) <= 5 << 30


def test_updates_work_where_only_a_bare_etag_matches_and_end_where_none_does(lab, s3, s3_proxy, monkeypatch):
    store = BucketStore(StoreAddress(url=s3.bucket()), lab.credentials.connection("s3"))
    monkeypatch.setattr(random, "uniform", lambda *_: 0)

    with s3_proxy.like_ceph() as refused:
        for _ in range(4):
            store.update("count", lambda old: (old or b"") + b"x")
    with contextlib.ExitStack() as stack, pytest.raises(Busy, match="conditional writes in a row were refused"):
        stack.enter_context(s3_proxy.faulty(lambda request: 412 if request.method == "PUT" else None))
        store.update("count", lambda old: old + b"x")

    assert (store.read("count"), len(refused)) == (b"xxxx", 1)
