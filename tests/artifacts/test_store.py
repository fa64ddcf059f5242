"""The store's lock, and how an object store's errors are reported."""

import errno
import fcntl
import socket
from concurrent.futures import ThreadPoolExecutor, wait

import aiohttp
import botocore.exceptions
import pytest
from filelock import SoftFileLease

from trainflow.artifacts import objects
from trainflow.artifacts.store import BucketStore, DiskStore
from trainflow.errors import TrainflowError, Unreachable
from trainflow.spec.keys.results import StoreAddress
from trainflow.transport.credentials import Connection


@pytest.fixture
def store(tmp_path):
    return DiskStore(StoreAddress(url=str(tmp_path)))


def test_updates_at_the_same_time_are_all_kept(store):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: store.update("new/folder/count", lambda old: (old or b"") + b"x"), range(40)))

    assert store.read("new/folder/count") == b"x" * 40


def test_an_update_waits_for_the_lock_as_release_1_takes_it(store, tmp_path):
    with ThreadPoolExecutor(1) as threads, open(tmp_path / ".run.json.lock", "a+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        update = threads.submit(store.update, "run.json", lambda old: old + b" new")
        assert not wait([update], 1).done
        store.write("run.json", b"old")

    assert store.read("run.json") == b"old new"


def test_release_1_waits_for_an_update_on_a_file_that_it_opened_before(store, tmp_path):
    def change(old):
        with pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return b"changed"

    with open(tmp_path / ".run.json.lock", "a+b") as lock:
        store.update("run.json", change)
        store.update("run.json", change)

    assert store.read("run.json") == b"changed"


@pytest.mark.timeout(60)
def test_a_lease_that_a_kill_has_left_empty_is_taken_over(store, tmp_path):
    (tmp_path / ".run.json.lease").touch()
    store.update("run.json", lambda old: b"written")

    assert store.read("run.json") == b"written"


def test_an_update_waits_for_a_lease_that_is_held_for_long(store, tmp_path):
    with ThreadPoolExecutor(1) as threads, SoftFileLease(tmp_path / ".run.json.lease", lease_duration=90):
        update = threads.submit(store.update, "run.json", lambda old: old + b" new")
        assert not wait([update], 6).done
        store.write("run.json", b"old")

    assert store.read("run.json") == b"old new"


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_can_still_hold_a_store(store, tmp_path, monkeypatch, number):
    def flock_double(*_):
        raise OSError(number, "no locks")

    (tmp_path / ".run.json.lock").touch()
    monkeypatch.setattr(fcntl, "flock", flock_double)
    store.update("run.json", lambda old: b"written")

    assert store.read("run.json") == b"written"


@pytest.mark.parametrize(
    ("error", "kind", "said"),
    [
        (botocore.exceptions.NoCredentialsError(), TrainflowError, "no credentials"),
        (botocore.exceptions.ParamValidationError(report="bad bucket"), TrainflowError, "bad bucket"),
        (botocore.exceptions.ReadTimeoutError(endpoint_url="x"), Unreachable, "cannot reach"),
        (botocore.exceptions.ConnectionClosedError(endpoint_url="x"), Unreachable, "cannot reach"),
        (aiohttp.ClientPayloadError(), Unreachable, "cannot reach"),
        (aiohttp.ServerDisconnectedError(), Unreachable, "cannot reach"),
        (aiohttp.ClientOSError(errno.ECONNRESET, "reset"), Unreachable, "cannot reach"),
        (BrokenPipeError(), Unreachable, "cannot reach"),
        (TimeoutError(), Unreachable, "cannot reach"),
        (PermissionError(), TrainflowError, "access denied"),
        (OSError("slow down"), TrainflowError, "slow down"),
        (type("NotAConnectionBug", (Exception,), {})("a bug"), None, "a bug"),
    ],
)
def test_an_object_stores_error_is_judged_by_its_type(error, kind, said):
    with pytest.raises(Exception, match=said) as caught, objects.explained("s3://bucket"):
        raise error

    assert caught.type is (kind or type(error))


def test_a_bucket_whose_server_is_down_is_unreachable(monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        extra = {
            "endpoint_url": f"http://127.0.0.1:{not_listening.getsockname()[1]}",
            "region_name": "test",
            "config_kwargs": {"retries": {"max_attempts": 0}},
        }
        store = BucketStore(StoreAddress(url="s3://bucket"), Connection(login="test", password="test", extra=extra))
        with pytest.raises(Unreachable, match="cannot reach s3://bucket"):
            store.read("run.json")
