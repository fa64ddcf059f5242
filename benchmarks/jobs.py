"""What trainflow adds to a job: from submitting to knowing the result, and to training itself."""

import re
import time

import yaml

from benchmarks.measure import compare, laboratory, timed
from tests.beds import eventually, output_of
from tests.beds.kubernetes import KubernetesBed
from tests.beds.slurm import SlurmBed
from tests.lab import BIN
from tests.servers import free_port
from trainflow.backends import close_backends
from trainflow.runs.attempts.watch import Watcher
from trainflow.runs.steps import collect, train

THROUGHPUT = """
    import time, torch, torch.distributed as dist
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    network = torch.nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.001)
    batch = torch.randn(1024, 256)
    for step in range(-20, 300):
        if step == 0:
            started = time.perf_counter()
        optimizer.zero_grad()
        (loss := network(batch).square().mean()).backward()
        optimizer.step()
        if step % 10 == 0:
            print("loss", loss.item(), flush=True)
    print(f"rate {300 / (time.perf_counter() - started)}")  # In one write, since both ranks share torchrun's output.
    dist.destroy_process_group()
"""


def no_op(lab, **keys):
    """The whole `train` step, from no connection (and no moving pod) to the recorded outcome."""
    run = lab.stage(command=["true"], **keys)
    close_backends()

    def to_the_end():
        owner = train.take_over(run, 0)
        while watch := train.advance(run, owner):
            Watcher(watch, lab.credentials).wait()

    seconds = timed(to_the_end)
    assert collect.collect(run).state == "succeeded"
    close_backends()
    return seconds


def three_pods(namespace):
    pod = {
        "restartPolicy": "Never",
        "containers": [{"name": "main", "image": "localhost/python:1", "command": ["true"]}],
    }
    spec = {"completionMode": "Indexed", "completions": 3, "parallelism": 3, "template": {"spec": pod}}
    job = yaml.safe_dump({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "peer"}, "spec": spec})
    seconds = timed(
        lambda: (
            namespace.kubectl("apply", "-f", "-", input=job),
            namespace.kubectl("wait", "--for=condition=Complete", "job/peer"),
        )
    )
    namespace.kubectl("delete", "job", "peer")
    eventually(lambda: not namespace.objects("pods"))
    return seconds


def rate(output):
    return float(re.search(r"rate (\d+\.\d+)", output)[1])


def main():
    with laboratory() as lab:
        lab.model(program=THROUGHPUT, resources={"processes_per_node": 2})
        torchrun = [BIN / "torchrun", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
        compare(
            "Training throughput, beside bare torchrun",
            lambda: (lab.train(), rate(lab.output()))[1],
            lambda: rate(output_of(*torchrun, lab.folder / "code/model/train.py")),
            0.99, "steps/s", rounds=15, at_least=True,
        )  # fmt: skip

        bed = SlurmBed()
        lab.cluster(bed.slurm(), bed.connection)

        def sbatch():
            time.sleep(1)
            return timed(lambda: bed.ssh("sbatch --wait -o /dev/null --wrap true"))

        compare("A no-op Slurm job, beside ssh sbatch --wait", lambda: no_op(lab), sbatch, 1.0, rounds=5)

        with KubernetesBed().namespace() as namespace:
            lab.cluster(namespace.cluster(), namespace.connection)
            compare(
                "A no-op three-pod job, beside kubectl",
                lambda: no_op(lab, resources={"nodes": 3}),
                lambda: three_pods(namespace),
                1.5,
            )
