"""Requests to a real agent: their types, their deadlines and their errors."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

import trainflow
from trainflow.agent import files
from trainflow.agent.protocol.replies import Machine, Stamp
from trainflow.agent.protocol.requests import DEADLINES
from trainflow.agent.serve import machine, storage
from trainflow.errors import TrainflowError, Unreachable
from trainflow.transport.channel import LocalTransport
from trainflow.transport.remote import Remote

PACKAGE = Path(trainflow.__file__).parent


@pytest.fixture
def remote():
    yield (remote := Remote(LocalTransport(), sys.executable))
    remote.close()


def test_a_reply_arrives_as_its_declared_type_whatever_bytes_a_name_has(remote, tmp_path):
    name = os.fsdecode(b"caf\xe9")
    remote.call(files.write, str(tmp_path / name), b"\0\xff")
    chunks = []

    found = remote.call(storage.survey, str(tmp_path))
    remote.call(storage.send_file, str(tmp_path / name), 0, chunks.append)

    assert (type(found[name]), found[name].size, chunks) == (Stamp, 2, [b"\0\xff"])
    assert type(remote.call(machine.describe)) is Machine


def test_a_request_that_hangs_ends_at_its_deadline_and_the_next_one_is_answered(remote, tmp_path, monkeypatch):
    os.mkfifo(never_written := tmp_path / "pipe")
    monkeypatch.setitem(DEADLINES, storage.read_tail, 0.5)

    with pytest.raises(Unreachable, match=r"this machine did not answer within 0\.5 s"):
        remote.call(storage.read_tail, str(never_written))
    assert remote.exists(str(never_written))


def test_a_slow_receiver_does_not_count_against_the_deadline(remote, tmp_path, monkeypatch):
    (tmp_path / "big").write_bytes(bytes(4 * files.CHUNK))
    remote.exists("/")
    monkeypatch.setitem(DEADLINES, storage.send_file, 1)
    sizes = []

    def receive(chunk):
        subprocess.run(["sleep", "0" if sizes else "2.5"], check=True)
        sizes.append(len(chunk))

    assert remote.call(storage.send_file, str(tmp_path / "big"), 0, receive)
    assert sum(sizes) == 4 * files.CHUNK


def test_a_function_without_a_deadline_cannot_be_called(remote, tmp_path):
    with pytest.raises(AssertionError, match="touch is not marked with @request"):
        remote.call(files.touch, str(tmp_path / "file"))
    assert not (tmp_path / "file").exists()


def test_an_error_names_the_host_and_the_next_request_is_answered(remote, tmp_path):
    with pytest.raises(TrainflowError, match=r"on this machine: .*absent: No such file"):
        remote.call(files.sha256_of, str(tmp_path / "absent"))
    assert remote.exists(str(tmp_path))


def test_a_lock_is_held_for_the_length_of_its_block(remote, tmp_path):
    def is_free():
        return subprocess.run(["flock", "--nonblock", tmp_path / "lock", "true"]).returncode == 0

    with remote.open(storage.Lock, str(tmp_path / "lock")):
        assert remote.exists(str(tmp_path)) and not is_free()
    assert is_free()


def test_the_agent_imports_only_itself_and_the_standard_library():
    imported = set()
    for node in (node for path in (PACKAGE / "agent").rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            imported |= {node.module} if isinstance(node, ast.ImportFrom) else {name.name for name in node.names}
    foreign = {name for name in imported if name.partition(".")[0] not in sys.stdlib_module_names}
    assert {".".join(name.split(".")[:2]) for name in foreign} == {"trainflow.agent"}
