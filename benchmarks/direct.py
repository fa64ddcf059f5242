"""Direct transfers between a node and a real S3 server, beside s5cmd and rclone on the same node.

The server listens inside the node's network. The worker reaches it through a relay, which counts its bytes.
"""

import os
import shutil
import statistics

from benchmarks.measure import ROUNDS, laboratory, report, timed
from benchmarks.transfers import MIB, write_large, write_small
from tests.beds import TOOLS, output_of
from tests.beds.slurm import SlurmBed
from tests.servers import s3_server
from trainflow.agent.checkpoints.inventory import Inventory
from trainflow.artifacts.checkpoints import fetch
from trainflow.artifacts.search import search_for
from trainflow.backends import close_backends
from trainflow.runs.steps.stage import Stager

PEERS = TOOLS.resolve() / "peers/transfers"
TARGET = 1.2
# Each peer is tried with each of its settings once, and the fastest of all is the one to beat.
SETTINGS = (
    "s5cmd --log error cp '{source}/*' {target}/",
    "s5cmd --log error --numworkers 16 cp --concurrency 8 '{source}/*' {target}/",
    "rclone copy --fast-list --no-check-dest --transfers 16 --s3-no-head-object --s3-no-head --s3-no-check-bucket "
    "--s3-chunk-size 32M --use-server-modtime --local-no-set-modtime --inplace {source} {target}",
)


class Bench:
    def __init__(self, lab, bed, s3):
        self.lab, self.bed, self.s3, self.bucket = lab, bed, s3, s3.bucket()
        lab.credentials.connections["s3"] = s3.connection
        self.root = lab.cluster(bed.hosts(shared=True, hosts=["n1"], transfer="direct"), bed.connection)["root"]
        self.shares = []

    def peer(self, command, source, target):
        connection = self.s3.connection
        address = connection.extra["endpoint_url"]
        env = (
            f"PATH={PEERS}/bin:$PATH AWS_ACCESS_KEY_ID={connection.login} AWS_SECRET_ACCESS_KEY={connection.password} "
            f"AWS_REGION=us-east-1 AWS_EC2_METADATA_DISABLED=true S3_ENDPOINT_URL={address} RCLONE_CONFIG=/dev/null "
            f"RCLONE_S3_ENDPOINT={address} RCLONE_S3_ENV_AUTH=true RCLONE_S3_PROVIDER=SeaweedFS"
        )
        if command.startswith("rclone"):
            source, target = (each.replace("s3://", ":s3:") for each in (source, target))
        os.sync()
        return timed(lambda: self.bed.ssh(f"env {env} {command.format(source=source, target=target)}", "n1"))

    def ours(self, work, size):
        def through_the_worker():
            folder = "/sys/class/net/eth0/statistics"
            ssh = output_of(
                "ip",
                "netns",
                "exec",
                self.bed.network_of("client").rpartition("/")[2],
                "cat",
                f"{folder}/rx_bytes",
                f"{folder}/tx_bytes",
            )
            return self.s3.relay.bytes + sum(map(int, ssh.split()))

        close_backends()
        os.sync()
        before, seconds = through_the_worker(), timed(work)
        self.shares.append((through_the_worker() - before) / size)
        return seconds

    def compare(self, label, ours, peer):
        self.shares.clear()
        tried = {command: peer(command) for command in SETTINGS}
        best = min(tried, key=tried.get)
        mine, theirs = map(statistics.median, zip(*((ours(), peer(best)) for _ in range(ROUNDS)), strict=True))
        verdict = f"ratio {mine / theirs:.2f}{', missed' * (mine / theirs > TARGET)}"
        others = ", ".join(f"{command.split()[0]} {seconds:.1f} s" for command, seconds in tried.items())
        share = f"{max(self.shares):.2%} of the bytes through the worker"
        report(label, f"{mine:.2f} s; {best.split()[0]} {theirs:.2f} s; {verdict}; {share} (first tries: {others})")

    def staging(self, label, prefix, size):
        data = {"d": {"source": f"{self.bucket}/{prefix}", "connection": "s3"}}
        stager = Stager(self.lab.resolve(command="true", data=data), self.lab.credentials)

        def ours():
            shutil.rmtree(self.bed.path(self.root), ignore_errors=True)
            return self.ours(lambda: stager.data({}), size)

        def peer(command):
            shutil.rmtree(self.bed.path(self.root), ignore_errors=True)
            return self.peer(command, f"{self.bucket}/{prefix}", self.root)

        self.compare(label, ours, peer)

    def collecting(self):
        store = {"url": f"{self.bucket}/store", "connection": "s3"}
        run = self.lab.stage(command="true", checkpoints={"pattern": "step-{step}"}, store=store)
        folder = run.workspace().folder
        for shard in range(8):
            write_large(self.bed.path(f"{folder.output}/step-1/shard-{shard}"), 128)

        def collect():
            inventory = Inventory(run.workspace().backend.remotes(), folder, search_for(run.config.model))
            fetch(inventory, inventory.complete[0], run.store, "collected", False, run.config.cluster)

        def ours():
            run.store.remove("collected")
            return self.ours(collect, 1024 * MIB)

        def peer(command):
            run.store.remove("collected")
            return self.peer(command, folder.output, f"{self.bucket}/store/collected")

        self.compare("Collecting 1 GiB in 8 shards", ours, peer)


def main():
    if not PEERS.exists():
        output_of("micromamba", "create", "-qy", "--prefix", PEERS, "--channel", "conda-forge", "s5cmd", "rclone")
    with (
        laboratory() as lab,
        SlurmBed.temporary("direct") as bed,
        s3_server(lab.write("s3/log", "").parent, bed.network_of("n1")) as s3,
    ):
        bench, original = Bench(lab, bed, s3), bed.path("/srv/shared/original")
        write_large(original / "large/file", 1024)
        write_small(original / "small", 10_000)
        bench.peer(SETTINGS[1], "/srv/shared/original", f"{bench.bucket}/both")
        shutil.rmtree(original)
        bench.staging("Staging one 1 GiB object and 10,000 of 10 KB", "both", 1024 * MIB + 10**8)
        bench.staging("The large one alone", "both/large", 1024 * MIB)
        bench.staging("The small ones alone", "both/small", 10**8)
        bench.collecting()
