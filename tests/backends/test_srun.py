"""The srun launcher, with real Open MPI over PMIx."""

import pytest

from tests.beds import WITH_THIS_PYTHON, eventually
from tests.lab import processes_of
from tests.workloads.parity import shipped


@pytest.fixture(autouse=True)
def on_slurm(lab, slurm_bed):
    lab.cluster(slurm_bed.slurm(setup=[WITH_THIS_PYTHON, "export SET_UP_ON=$(hostname)"]), slurm_bed.connection)


@pytest.mark.soak
def test_the_mpi_example_trains_on_two_nodes(lab):
    record = lab.train(shipped(lab, "mpi-regression", launcher="srun"), {"nodes": 2})

    assert (record.error, record.metrics.get("accuracy", 0) > 0.9) == (None, True), lab.output()
    assert all(f"rank {rank} of 4 on n{rank // 2 + 1}" in lab.output(rank=rank) for rank in range(4))


def test_the_rank_that_dies_is_named_and_a_spare_joins_the_next_group(lab):
    program = """
        import os, socket, sys
        from mpi4py import MPI
        world = MPI.COMM_WORLD
        assert (world.rank, os.environ["SET_UP_ON"]) == (int(os.environ["RANK"]), socket.gethostname())
        hosts = world.allgather(socket.gethostname())
        if (world.rank, os.environ["TRAINFLOW_ATTEMPT"]) == (1, "1"):
            os._exit(75)
        world.barrier()
        print(*hosts)
    """
    recovery = {"spares": 1, "rules": [{"exit_code": 75, "then": "replace_node"}]}
    resources = {"nodes": 2, "processes_per_node": 2, "cpus_per_process": 2, "accelerators": "gpu:2"}

    record = lab.train(program=program, launcher="srun", resources=resources, recovery=recovery)

    failed, again = record.attempts
    assert (record.error, failed.failed_rank, failed.job_id) == (None, 1, again.job_id), lab.output()
    assert lab.output(rank=3).split() == [host for host in again.nodes for _ in range(2)]
    eventually(lambda: not processes_of(record.run_id))
