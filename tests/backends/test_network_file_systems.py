"""A root on a real network file system, whose clients cache names and attributes and keep their locks to themselves."""

import os
import sys
import threading
import time

import pytest

from tests.beds import HERE, eventually, output_of
from tests.beds.slurm import SlurmBed
from tests.lab import in_background, rank_processes
from tests.runs.test_housekeeping import findings
from trainflow.agent import caching, files
from trainflow.agent.serve import storage
from trainflow.artifacts.sources import in_memory
from trainflow.artifacts.upload import upload
from trainflow.backends import open_backend

pytestmark = pytest.mark.xdist_group("network file system")
SECONDS = 5


@pytest.fixture(scope="module")
def bed(main_slurm_bed):
    with SlurmBed.temporary("network") as bed:
        bed.mount_network_file_system(SECONDS)
        yield bed


@pytest.mark.parametrize(
    ("mount", "seconds"),
    [
        ("nfs4 server:/export rw,vers=4.2,hard", 60),
        ("nfs server:/export rw,vers=3,acregmax=120,acdirmin=5,acdirmax=90", 120),
        ("nfs4 server:/export rw,sync,acregmin=0,acregmax=0,acdirmin=0,acdirmax=0,noac", 0),
        ("fuse.gcsfuse bucket rw,user_id=0", 60),
        ("lustre 10.0.0.1@o2ib:/scratch rw,flock", 0),
        ("ext4 /dev/vda rw", 0),
    ],
)
def test_a_mount_says_how_long_it_caches(mount, seconds):
    assert caching.of_mount(f"36 25 0:52 / /home rw,relatime shared:1 - {mount}") == seconds


@pytest.mark.parametrize("kind", ["slurm", "hosts"])
def test_a_short_job_that_fails_once_resumes_with_all_its_shards_and_lines(lab, bed, kind):
    lab.cluster(bed.slurm() if kind == "slurm" else bed.hosts(shared=True), bed.connection)
    command = """
        cd {{ output_dir }}; echo "attempt $TRAINFLOW_ATTEMPT from ${TRAINFLOW_RESUME_FROM##*/}."
        echo $RANK >step-$TRAINFLOW_ATTEMPT-rank-$RANK
        [ $TRAINFLOW_ATTEMPT = 2 ] || { sleep 1; exit $RANK; }
    """

    record = lab.train(command=command, resources={"nodes": 2}, checkpoints={"pattern": "step-{step}-rank-{rank}"})

    assert ([attempt.cause for attempt in record.attempts], record.error) == (["program_error", "completed"], None)
    assert (record.checkpoint.step, len(record.checkpoint.files)) == (2, 2)
    assert [lab.output().count(line) for line in ("attempt 1 from .", "attempt 2 from step-1")] == [2, 2]


@pytest.mark.parametrize("pause", [12, 130])
@pytest.mark.soak
def test_ranks_outlive_a_file_system_that_pauses_for_longer_than_their_lease(lab, bed, pause):
    lab.cluster(bed.slurm(), bed.connection)
    command = "echo up; until [ -e /srv/shared/go-$TRAINFLOW_RUN_ID ]; do sleep .2; done; echo done"
    lease = {"lease": "6s"} if pause < 60 else {}
    run, result = lab.start(command=command, resources={"nodes": 2}, recovery=lease)
    lab.await_output("up", run, 2)

    with bed.file_system_paused():
        time.sleep(pause)
        assert rank_processes(run.id, 0) and rank_processes(run.id, 1)
    bed.path(f"/srv/shared/go-{run.id}").touch()

    assert [attempt.cause for attempt in result.result(150).attempts] == ["completed"]
    assert lab.output().count("] done") == 2


def test_two_nodes_that_stage_one_large_file_at_once_both_get_it_whole(lab, bed):
    keys = lab.cluster(bed.hosts(shared=True), bed.connection)
    hosts = open_backend(lab.project.cluster("target").cluster, lab.credentials).machines.values()
    source = in_memory("large", bytes(range(256)) * (80 << 10))

    stagings = [in_background(lambda host=host: upload(host, keys["root"], source, "large")[0]) for host in hosts]

    names = [staging.result(120)["tree"] for staging in stagings]
    for name in names:
        assert bed.ssh(f"sha256sum <{keys['root']}/trees/{name}/large", "n3").split()[0] == source.files[0].sha256


def test_a_store_loses_no_update_from_machines_that_remember_its_folder_as_missing(bed):
    program = """
import os, time
from trainflow.artifacts.store import DiskStore
from trainflow.spec.keys.results import StoreAddress
store = DiskStore(StoreAddress(url="/srv/net/store"))
os.path.exists("/srv/net/store/model")
os.mkdir(f"/srv/shared/looked/{os.uname().nodename}")
while len(os.listdir("/srv/shared/looked")) < 3:
    time.sleep(0.05)
for _ in range(40):
    store.update("model/count", lambda old: time.sleep(0.01) or (old or b"") + b"x")
"""
    bed.on("login", "mkdir", "/srv/net/store", "/srv/shared/looked")

    for worker in [in_background(lambda node=node: bed.on(node, sys.executable, "-c", program)) for node in bed.NODES]:
        worker.result(200)

    assert bed.on("login", "cat", "/srv/net/store/model/count") == "x" * 120


@pytest.mark.parametrize(
    ("timeout", "level", "said"),
    [("5s", "ok", "trainflow waits 5 s after each attempt"), ("1s", "problem", "set the cluster's 'cache_timeout'")],
)
def test_doctor_measures_the_delay_and_finds_that_locks_are_local(lab, bed, timeout, level, said):
    lab.cluster(bed.slurm(cache_timeout=timeout), bed.connection)

    found = {finding.label: finding for finding in findings(lab)}

    assert (found["visibility"].level, said in found["visibility"].text) == (level, True), found
    assert (found["locks"].level, found["file operations"].level) == ("note", "ok")


def test_doctor_says_what_a_mounted_bucket_lacks(lab, bed):
    output_of(HERE / "bucket_mount.sh", env=bed.env)
    lab.cluster(bed.hosts(hosts=["n1"], root="/srv/bucket/root"), bed.connection)
    eventually(lambda: "/srv/bucket" in bed.on("n1", "cat", "/proc/mounts"))

    (problem,) = [finding.text for finding in findings(lab) if finding.level == "problem"]

    assert "make symbolic links, as happens on a mounted bucket; move 'root'" in problem


def test_nodes_can_make_the_same_folders_and_locks_at_once(lab, bed):
    root = lab.cluster(bed.hosts(shared=True), bed.connection)["root"]
    hosts = open_backend(lab.resolve(command="true").cluster, lab.credentials).machines.values()
    together = threading.Barrier(len(hosts), timeout=60)

    def write(host):
        for number in range(10):
            together.wait()
            host.write(f"{root}/{number}/deeper/{host.name}", "")
            together.wait()
            with host.open(storage.Lock, f"{root}/{number}/lock"):
                pass

    for writing in [in_background(lambda host=host: write(host)) for host in hosts]:
        writing.result(200)

    assert len(bed.ssh(f"find {root} -type f -name 'n?'", "n3").split()) == 20


def test_a_folder_that_another_node_has_removed_is_empty_though_this_one_remembers_it(tmp_path, monkeypatch):
    """A double gives the stale answer, since the real one depends on what the client's cache has kept."""
    gone, isdir = f"{tmp_path}/secrets", os.path.isdir
    monkeypatch.setattr(os.path, "isdir", lambda path: path == gone or isdir(path))
    assert files.names(gone) == []
    files.remove(gone)
