"""How full a sweep keeps its slots, and what a trial and a cached step add."""

import random
import time

from benchmarks.measure import compare, install_peers, laboratory, report, timed
from tests.airflow.deployment import deployed
from tests.beds import WITH_THIS_PYTHON, eventually
from tests.beds.slurm import SlurmBed
from tests.lab import in_background

TRIALS, SLOTS = 40, 4
SECONDS = random.Random(0).sample(range(20, 101), TRIALS)
LOSS = {"loss": {"pattern": r"loss (\S+)", "goal": "min"}}
HYDRA = ("hydra-core", "hydra-optuna-sweeper", "hydra-submitit-launcher")
# It sleeps, so that the contenders can run at the same time on the same two cores.
WORK = """
import sys, time

def train(seconds, folder):
    started = time.time()
    time.sleep(seconds)
    with open(f"{folder}/{seconds}.span", "w") as file:
        print(started, time.time(), file=file)
    print("loss", seconds)
    return seconds
"""
WITH_HYDRA = """
import hydra

@hydra.main(config_path=None)
def main(config):
    return train(config.seconds, config.folder)

main()
"""


class Contender:
    def __init__(self, bed, name):
        self.inside, self.folder = f"/srv/shared/{name}", bed.path(f"/srv/shared/{name}")
        self.folder.mkdir()
        self.folder.chmod(0o777)

    def write_model(self, lab, name):
        sweep = {"params": {"seconds": SECONDS}, "parallel": SLOTS}
        program, command = (
            f"{WORK}train(int(sys.argv[1]), sys.argv[2])",
            f"python train.py {{{{ params.seconds }}}} {self.inside}",
        )
        return lab.model(name, program, command=command, params={"seconds": 1}, metrics=LOSS, sweep=sweep)

    def busy(self, seconds):
        """The share of the slots' time in which a program ran: from the first start to the last end, and in all."""
        spans = [list(map(float, path.read_text().split())) for path in self.folder.glob("*.span")]
        assert len(spans) == TRIALS
        work = sum(end - start for start, end in spans) / SLOTS
        between = max(end for _, end in spans) - min(start for start, _ in spans)
        return f"{work / between:.1%} busy, {work / seconds:.1%} of the whole {seconds:.0f} s"


def with_hydra(bed, contender):
    pinned = [f"{name}==1.4.0rc3" for name in HYDRA]
    peers = install_peers("hydra", *pinned, "omegaconf==2.4.1rc2", "submitit==1.5.4")
    (contender.folder / "train.py").write_text(WORK + WITH_HYDRA)
    options = (
        f"hydra/sweeper=optuna hydra/sweeper/sampler=grid hydra.sweeper.n_trials={TRIALS} hydra.sweeper.n_jobs={SLOTS} "
        f"hydra/launcher=submitit_slurm +folder={contender.inside} '+seconds=choice({','.join(map(str, SECONDS))})'"
    )
    bed.ssh(f"{WITH_THIS_PYTHON} PYTHONPATH={peers}; cd {contender.inside}; python train.py --multirun {options}")


def under_airflow(airflow, name):
    run = airflow.trigger(f"{name}.sweep")
    eventually(lambda: time.sleep(3) or airflow.api("GET", run.path)["state"] == "success", 3600)


def slots(lab, bed):
    ours, deferred, peer = (Contender(bed, name) for name in ("command", "deferred", "hydra"))
    ours.write_model(lab, "command")
    with laboratory() as other:
        other.cluster(bed.slurm(setup=WITH_THIS_PYTHON), bed.connection)
        deferred.write_model(other, "deferred")
        with deployed(other) as airflow:
            airflow.await_dag("deferred.sweep")
            works = (
                lambda: lab.cli("sweep", "command"),
                lambda: under_airflow(airflow, "deferred"),
                lambda: with_hydra(bed, peer),
            )
            seconds = [future.result() for future in [in_background(lambda work=work: timed(work)) for work in works]]
    for label, contender, took in zip(
        ("trainflow sweep", "Its DAG, deferring", "Hydra"), (ours, deferred, peer), seconds, strict=True
    ):
        report(
            f"{TRIALS} trials on {SLOTS} Slurm slots: {label}",
            f"{contender.busy(took)}; ratio {took / seconds[-1]:.2f}",
        )


def overheads(lab):
    def seconds(*argv):
        return timed(lambda: lab.cli(*argv))

    keys = {"command": "echo loss {{ params.x }}", "params": {"x": 0}, "metrics": LOSS}
    for count in (1, 21):
        lab.model(f"trials-{count}", **keys, sweep={"params": {"x": list(range(count))}})
    compare(
        "A further no-op trial on Slurm, beside a further trainflow run",
        lambda: (seconds("sweep", "trials-21") - seconds("sweep", "trials-1")) / 20,
        lambda: seconds("run", "trials-1"),
        0.1,
    )

    steps = {f"step{number}": f"echo {number} > {{{{ output_dir }}}}/part" for number in range(10)}
    lab.model("steps", **keys, preprocess=steps)
    lab.cli("run", "steps")
    added = sorted((seconds("run", "steps") - seconds("run", "trials-1")) / len(steps) for _ in range(3))
    report("A cached step on Slurm, in trainflow run", f"{added[1]:.2f} s")


def main():
    with laboratory() as lab, SlurmBed.temporary("sweeps") as bed:
        lab.cluster(bed.slurm(setup=WITH_THIS_PYTHON), bed.connection)
        overheads(lab)
        slots(lab, bed)
