"""Real training moves from Slurm to Kubernetes to SSH hosts."""

import pytest

from benchmarks.campaign.trial import weights_of
from tests.beds import REPOSITORY, WITH_THIS_PYTHON
from tests.lab import processes_of
from tests.moves import await_record, move, told

STEPS = 400


def digits(pause):
    return {
        "code": str(REPOSITORY / "examples/digits"),
        "data": {"digits": str(REPOSITORY / "examples/data/digits.csv")},
        "command": f"python train.py --data {{{{ data.digits }}}} --output {{{{ output_dir }}}} --steps {STEPS} "
        f"--save-every 25 --pause {pause} {{% if resume_from %}}--resume {{{{ resume_from }}}}{{% endif %}}",
        "checkpoints": "torch",
    }


@pytest.mark.long
@pytest.mark.soak
def test_ddp_ends_with_the_weights_of_an_undisturbed_run(lab, slurm_bed, shared_namespace):
    expected = weights_of(lab.train(**digits(0), resources={"processes_per_node": 2}).checkpoint.path)
    lab.cluster(slurm_bed.slurm(setup=WITH_THIS_PYTHON, env={"PAUSE": 0.2}), slurm_bed.connection, "hpc")
    lab.cluster(shared_namespace.cluster_with_this_machine(env={"PAUSE": 0.2}), shared_namespace.connection, "k8s")
    lab.cluster(slurm_bed.hosts(setup=WITH_THIS_PYTHON, env={"PAUSE": 0}), slurm_bed.connection, "hosts")
    run, ended = lab.start(cluster=["hpc", "k8s", "hosts"], **digits("$PAUSE"), resources={"nodes": 2})

    for number, cluster in enumerate(("k8s", "hosts"), 1):
        await_record(run, lambda record, number=number: len(record.attempts) == number and record.live_job)
        lab.await_output(" loss ", count=lab.output().count(" loss ") + 2)
        move(lab, run, cluster)
    record = ended.result(200)

    assert told(record) == [("hpc", "moved"), ("k8s", "moved"), ("hosts", "completed")]
    first, second = (int(each.resumed_from.rpartition("-")[2].removesuffix(".pt")) for each in record.attempts[1:])
    assert 0 < first < second < STEPS
    assert weights_of(record.checkpoint.path) == expected
    assert not processes_of(run.id)
