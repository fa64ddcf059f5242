"""The fault campaign: real DDP training on three back ends, hit at random moments, must end as if nothing happened.

    python -m benchmarks.faults [--faults 24] [--seed 1] [--cache SECONDS]

The run's controller is a process that takes the operators' steps, so that it too can be killed at any moment. The store
is on S3 and compares ETags as Ceph does, every pod gets a sidecar, and one spare SSH host is broken. With --cache,
Slurm and the SSH hosts have their root on a network file system that caches for that long.
"""

import argparse
import collections
import contextlib
import hashlib
import io
import multiprocessing
import random
import re
import statistics
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measure import laboratory
from benchmarks.mishaps import (
    DIGITS,
    FAULTS,
    HANGING_SETUP,
    ON_A_NETWORK_FILE_SYSTEM,
    SAVE_EVERY,
    WHILE_TRAINING_GOES_ON,
    Mishaps,
    step_of,
)
from tests.beds import REPOSITORY, WITH_THIS_PYTHON, eventually
from tests.beds.kubernetes import KubernetesBed
from tests.beds.kubernetes.faults import with_sidecars
from tests.beds.slurm import SlurmBed
from tests.lab import Lab, processes_of, rank_processes, variables_of
from tests.servers import s3_server
from trainflow.agent import processes
from trainflow.runs.state.run import Run

FAULTS_PER_RUN = 8
STALL_SECONDS = 40
STEPS_PER_FAULT = 150
STEPS_PER_OUTAGE = 450


def model(steps, pause):
    options = f"--steps {steps} --save-every {SAVE_EVERY} --pause {pause}"
    return {
        "code": str(REPOSITORY / "examples/digits"),
        "data": {"digits": str(DIGITS)},
        "command": f"python train.py --data {{{{ data.digits }}}} --output {{{{ output_dir }}}} {options} "
        "{% if resume_from %}--resume {{ resume_from }}{% endif %}",
        "checkpoints": {"format": "torch", "collect_every": "5s"},
        "recovery": {"stall_timeout": f"{STALL_SECONDS}s", "lease": "15s", "grace": "10s", "setup_timeout": "20s"},
        "setup": HANGING_SETUP,
    }


def control(lab, reference, connection):
    lab.credentials.connections["s3"] = connection
    lab.drive(Run.at(reference, lab.credentials))


class Trial(Mishaps):
    """One run, and the faults that it suffers. Only its controller reaches the store through `proxy`."""

    def __init__(self, lab, place, rng, steps, store, proxy, connection):
        self.lab, self.place, self.rng, self.steps = lab, place, rng, steps
        self.proxy, self.connection = proxy, connection
        slurm = {"partition": "low", "nodelist": "n2,n3"}
        self.run = lab.stage(resources={"nodes": 2}, slurm=slurm, store=store, **model(steps, 0.04))
        self.tally = collections.Counter()
        self.delays = []
        self.restart_controller()

    def restart_controller(self):
        self.controller = multiprocessing.get_context("spawn").Process(
            target=control, args=(self.lab, self.run.reference, self.connection), daemon=True
        )
        self.controller.start()

    def announced(self):
        """The steps that the live attempt has announced, each just before saving it."""
        with contextlib.suppress(IndexError, OSError):
            pid = rank_processes(self.run.id, 0)[0]
            folder = self.run.workspace().folder.attempt(int(variables_of(pid).get("TRAINFLOW_ATTEMPT", 0)))
            return [
                int(step)
                for step in re.findall(
                    r"^step (\d+)", Path(f"/proc/{pid}/root{folder.log('rank-0')}").read_text(), re.M
                )
            ]
        return []

    def unfailed(self):
        record = self.run.read()
        assert record.state != "failed", record.error
        return record

    def suffer(self, fault):
        saved = eventually(lambda: time.sleep(0.3) or self.announced()[:-1], 600, "training")[-1]
        time.sleep(self.rng.uniform(0, 1.5))
        attempts, struck = len(self.run.read().attempts), time.time()
        self.tally[fault] += 1
        if ended := getattr(self, fault)():
            self.tally["expected attempts"] += ended
            following = eventually(
                lambda: [attempt for attempt in self.unfailed().attempts[attempts:] if attempt.job_id],
                600,
                f"a relaunch of {self.run.id} after {fault}",
            )[0]
            if fault not in ("leave_no_room", "spoil_the_relaunch"):
                self.delays.append(
                    following.submitted_at.timestamp() - struck - STALL_SECONDS * (fault == "freeze_rank")
                )
            self.tally["lost checkpoints"] += not following.resumed_from or step_of(following.resumed_from) < saved

    def watch_for_duplicates(self):
        while not self.tally["runs"]:
            trainers = [variables_of(pid) for pid in processes.named("python", processes_of(self.run.id))]
            jobs = {(seen.get("TRAINFLOW_ATTEMPT"), seen.get("MASTER_PORT")) for seen in trainers if "RANK" in seen}
            self.tally["duplicate jobs"] |= len(jobs) > 1
            self.tally["runs seen training"] |= bool(jobs)  # Or the line above could see no duplicate either.
            time.sleep(0.5)

    def play(self, faults, weights):
        threading.Thread(target=self.watch_for_duplicates, daemon=True).start()
        for fault in faults:
            self.suffer(fault)
        with self.uploads_cut() as cut:
            self.controller.join(600)
        self.tally["cut uploads"] = len(cut)
        record, tally = self.run.read(), self.tally
        tally["runs"] = 1
        tally["failed runs"] = record.state != "succeeded"
        tally["unexplained relaunches"] = len(record.attempts) - 1 - tally.pop("expected attempts", 0)
        tally["orphans"] = len(processes_of(record.run_id)) + len(self.left_with_scheduler())
        if record.config["cluster"]["type"] == "slurm":
            names = self.place.ssh("squeue -h -t all -o %j").split()
            tally["duplicate jobs"] += sum(names.count(name) > 1 for name in set(names) if record.run_id in name)
        if record.state == "succeeded":
            saved = self.run.store.read(f"{self.run.checkpoints}/{record.checkpoint.label}/{record.checkpoint.name}")
            whole = record.checkpoint.files[record.checkpoint.name] == hashlib.sha256(saved).hexdigest()
            tally["false successes"] = not whole or record.checkpoint.step != self.steps
            log = self.run.store.read(f"{self.run.path}/logs/attempt-{len(record.attempts)}/rank-0.log") or b""
            tally["lost logs"] = f"step {self.steps}".encode() not in log
            tally["runs with other weights"] = weights_of(io.BytesIO(saved)) != weights
        print(
            record.cluster, record.state, [attempt.cause for attempt in record.attempts], record.error or "", flush=True
        )

    def left_with_scheduler(self):
        kind = self.run.config.cluster.type
        if kind == "kubernetes":
            return [item for item in self.place.objects() if self.run.id in item["metadata"]["name"]]
        return (
            [name for name in self.place.ssh("squeue -h -o %j").split() if self.run.id in name]
            if kind == "slurm"
            else []
        )


BACK_ENDS = ("slurm", "ssh", "kubernetes")
VIOLATIONS = (
    "duplicate jobs",
    "orphans",
    "lost checkpoints",
    "lost logs",
    "false successes",
    "failed runs",
    "unexplained relaunches",
    "runs with other weights",
)


def weights_of(path):
    import torch  # Here, since every controller imports this module anew.

    return {name: tensor.numpy().tobytes() for name, tensor in torch.load(path)["network"].items()}


def faults_for(back_end, count, seed, back_ends=BACK_ENDS, kinds=FAULTS):
    """All kinds in a shuffled order, again and again.

    Each back end starts further into the order, so that together they cover every kind as soon as they can.
    """
    rng, start, faults = random.Random(seed), back_ends.index(back_end) * len(kinds) // len(back_ends), []
    while len(faults) < count:
        order = rng.sample(kinds, len(kinds))
        faults += order[start:] + order[:start]
    return faults[:count]


@contextlib.contextmanager
def clusters(cache):
    """By back end: its bed or namespace, and the keys of its cluster file."""
    with contextlib.ExitStack() as stack:
        bed = stack.enter_context(SlurmBed.temporary("campaign", ACCOUNTING="1", ENFORCE="limits"))
        bed.open_account()
        if cache:
            bed.mount_network_file_system(cache)
        hosts = bed.hosts(shared=bool(cache), setup=WITH_THIS_PYTHON)
        places = {"slurm": (bed, bed.slurm(setup=WITH_THIS_PYTHON)), "ssh": (bed, hosts)}
        if not cache:
            hosts["hosts"].append("n3")
            bed.on("n3", "touch", hosts["root"])
            namespace = stack.enter_context(KubernetesBed().namespace())
            stack.enter_context(with_sidecars(namespace))
            places["kubernetes"] = namespace, namespace.cluster_with_this_machine()
        yield places


def campaign(count, seed, cache):
    """`count` faults on each back end. Returns the tally and the delays from fault to resubmission."""
    with laboratory() as base, clusters(cache) as places, s3_server(base.write("s3/log", "").parent) as s3:
        kinds, runs = ON_A_NETWORK_FILE_SYSTEM if cache else FAULTS, {}
        for name in places:
            faults = faults_for(name, count, seed, tuple(places), kinds)
            runs[name] = [faults[start : start + FAULTS_PER_RUN] for start in range(0, count, FAULTS_PER_RUN)]
        steps = STEPS_PER_FAULT + max(
            sum(STEPS_PER_OUTAGE if fault in WHILE_TRAINING_GOES_ON else STEPS_PER_FAULT for fault in faults)
            for some in runs.values()
            for faults in some
        )
        weights = weights_of(base.train(resources={"processes_per_node": 2}, **model(steps, 0)).checkpoint.path)

        def on(name):
            rng, (place, keys), lab = random.Random(f"{seed} {name}"), places[name], Lab(base.folder / name)
            lab.cluster(keys, place.connection, name)
            lab.credentials.connections["s3"], store, trials = (
                s3.connection,
                {"url": s3.bucket(), "connection": "s3"},
                [],
            )
            with s3.behind_proxy() as (proxy, connection), proxy.like_ceph():
                for faults in runs[name]:
                    trials.append(trial := Trial(lab, place, rng, steps, store, proxy, connection))
                    try:
                        trial.play(faults, weights)
                    except Exception:  # Shown now, since the other back ends may go on for long.
                        traceback.print_exc()
                        raise
            return trials

        with ThreadPoolExecutor(3) as pool:
            trials = [trial for found in pool.map(on, places) for trial in found]
    tally = collections.Counter()
    for trial in trials:
        tally.update({name: int(number) for name, number in trial.tally.items()})
    return tally, [delay for trial in trials for delay in trial.delays]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--faults", type=int, default=24, help="on each back end")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cache", type=int, default=0, metavar="SECONDS")
    arguments = parser.parse_args()
    tally, delays = campaign(arguments.faults, arguments.seed, arguments.cache)
    for name, number in sorted(tally.items()):
        print(f"{name}: {number}")
    print(f"to resubmission: median {statistics.median(delays):.1f} s, longest {max(delays):.1f} s, of {len(delays)}")
    sys.exit(any(tally[name] for name in VIOLATIONS))
