"""Real servers on loopback, for the length of a `with` block."""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import uuid
from dataclasses import replace
from pathlib import Path

import pytest

from tests.beds import TOOLS, eventually, output_of
from tests.beds.relay import relay
from tests.proxy import faulty_proxy
from trainflow.artifacts.objects import filesystem
from trainflow.transport.credentials import Connection

_PORTS = range(61000, 65536)
"""Above those that Linux gives to outgoing connections, which could take one before its server has started."""
_turns = itertools.count(secrets.randbelow(len(_PORTS)))


def free_port():
    for turn in itertools.islice(_turns, len(_PORTS)):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", _PORTS[turn % len(_PORTS)])) as server:
            return server.getsockname()[1]
    raise AssertionError("no port is free")


def program(name, *folders):
    if not (found := shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ["PATH"]]))):
        pytest.skip(f"{name} is not installed; make test-clusters installs it")
    return found


@contextlib.contextmanager
def running(argv, log, **options):
    with open(log, "ab") as output:
        process = subprocess.Popen(
            list(map(str, argv)), stdout=output, stderr=output, start_new_session=True, **options
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class S3:
    def __init__(self, port):
        self.port = port
        extra = {"endpoint_url": f"http://127.0.0.1:{port}", "region_name": "us-east-1"}
        self.connection = Connection("s3", login="test-key", password="test-secret-key", extra=extra)
        self.files = filesystem("s3://", self.connection)

    def bucket(self):
        self.files.call_s3("create_bucket", Bucket=(name := f"bucket-{uuid.uuid4().hex[:8]}"))
        return f"s3://{name}"

    @contextlib.contextmanager
    def behind_proxy(self, certificate=None, **extra):
        """Yields a `FaultyProxy` in front of this server, and a connection that goes through it."""
        with faulty_proxy(self.port, certificate) as proxy:
            yield proxy, replace(self.connection, extra={**self.connection.extra, "endpoint_url": proxy.url, **extra})

    def works(self):
        with contextlib.suppress(Exception):
            for _ in range(2):  # After its first write, a new server can take 15 s to make room for another bucket.
                self.files.pipe(f"{self.bucket()}/probe", b"probe" * 1000)
            return True
        return False


@contextlib.contextmanager
def s3_server(folder, network=None):
    """In a `network` namespace, it is on that one's loopback, and its `relay` brings it to this machine's."""
    weed = program("weed", TOOLS / "services/bin")
    server = S3(port := free_port())
    keys = [{"accessKey": server.connection.login, "secretKey": server.connection.password}]
    (folder / "keys.json").write_text(
        json.dumps(
            {"identities": [{"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}]}
        )
    )
    argv = [
        weed,
        "server",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        f"-dir={folder}",
        "-s3",
        f"-s3.config={folder}/keys.json",
    ]
    argv += [f"-s3.port={port}", f"-s3.port.grpc={free_port()}", "-volume.max=1000", "-master.volumeSizeLimitMB=64"]
    argv += ["-master.telemetry=false", "-s3.port.iceberg=0"]
    argv += [
        f"-{part}.{option}={free_port()}" for part in ("master", "volume", "filer") for option in ("port", "port.grpc")
    ]
    inside = ["nsenter", f"--net={network}"] if network else []
    bridged = relay(port, to_network=network) if network else contextlib.nullcontext()
    with running([*inside, *argv], folder / "log", cwd=folder), bridged as server.relay:
        eventually(server.works, 120, "the S3 server")
        yield server


@contextlib.contextmanager
def postgres_server():
    """Yields the address of an empty database."""
    binaries = Path(program("initdb", *Path("/usr/lib/postgresql").glob("*/bin"))).parent
    user = "postgres" if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory(prefix="trainflow-postgres-") as folder:
        if user:
            shutil.chown(folder, user)
        output_of(
            binaries / "initdb",
            "--auth=trust",
            "--username=airflow",
            "--encoding=UTF8",
            "--no-sync",
            f"{folder}/data",
            user=user,
            cwd="/",
        )
        port = free_port()
        argv = [binaries / "postgres", "-D", f"{folder}/data", "-p", port, "-k", folder, "-h", "127.0.0.1", "-F"]
        with running(argv, f"{folder}/log", user=user, cwd="/") as server:
            eventually(
                lambda: "accepting" in output_of(binaries / "pg_isready", "-h", "127.0.0.1", "-p", port, check=False)
            )
            yield f"postgresql+psycopg2://airflow@127.0.0.1:{port}/postgres"
            server.send_signal(signal.SIGQUIT)
            server.wait()
