"""The fault campaign: real DDP training on three back ends, hit at random moments, must end as if nothing happened.

    python -m benchmarks.faults [--faults 21] [--seed 1]

The run's controller is a process that takes the operators' steps, so that it too can be killed at any moment.
"""

import argparse
import collections
import contextlib
import hashlib
import multiprocessing
import os
import random
import re
import signal
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measure import laboratory
from tests.beds import REPOSITORY, WITH_THIS_PYTHON, eventually
from tests.beds.kubernetes import KubernetesBed
from tests.beds.slurm import SlurmBed
from tests.lab import Lab, agent_processes, processes_of, rank_processes, variables_of
from trainflow.agent import processes
from trainflow.runs.state.run import Run

FAULTS_PER_RUN = 7
STALL_SECONDS = 40
SAVE_EVERY = 25
STEPS_PER_FAULT = 150


def model(steps, pause):
    options = f"--steps {steps} --save-every {SAVE_EVERY} --pause {pause}"
    return {
        "code": str(REPOSITORY / "examples/digits"),
        "data": {"digits": str(REPOSITORY / "examples/data/digits.csv")},
        "command": f"python train.py --data {{{{ data.digits }}}} --output {{{{ output_dir }}}} {options} "
        "{% if resume_from %}--resume {{ resume_from }}{% endif %}",
        "checkpoints": {"format": "torch", "collect_every": "5s"},
        "recovery": {"stall_timeout": f"{STALL_SECONDS}s", "lease": "15s", "grace": "10s"},
    }


def control(lab, reference):
    lab.drive(Run.at(reference, lab.credentials))


class Trial:
    """One run, and the faults that it suffers. Each fault is a method that returns whether it ends the attempt."""

    def __init__(self, lab, place, rng, steps):
        self.lab, self.place, self.rng, self.steps = lab, place, rng, steps
        slurm = {"partition": "low", "nodelist": "n2,n3"}
        self.run = lab.stage(resources={"nodes": 2}, slurm=slurm, **model(steps, 0.04))
        self.tally = collections.Counter()
        self.delays = []
        self.restart_controller()

    def restart_controller(self):
        self.controller = multiprocessing.get_context("spawn").Process(
            target=control, args=(self.lab, self.run.reference), daemon=True
        )
        self.controller.start()

    def kill_controller(self):
        self.controller.kill()
        self.controller.join()
        self.restart_controller()
        return False

    def drop_connections(self):
        if self.run.config.cluster.type == "kubernetes":
            with self.place.cut_off():
                time.sleep(2)
        else:
            clients = eventually(lambda: processes.named("ssh", processes.descendants(self.controller.pid)))
            self.hit(clients, signal.SIGKILL)
        return False

    def kill_rank(self):
        return self.hit(rank_processes(self.run.id, self.rng.randrange(2)), signal.SIGKILL)

    def freeze_rank(self):
        return self.hit(rank_processes(self.run.id, self.rng.randrange(2)), signal.SIGSTOP)

    def kill_agent(self):
        return self.hit(agent_processes(self.run.id, self.rng.randrange(2))[-1:], signal.SIGKILL)

    def kill_node(self):
        node = self.rng.randrange(2)
        return self.hit(agent_processes(self.run.id, node) + rank_processes(self.run.id, node), signal.SIGKILL)

    def kill_while_saving(self):
        ranks = rank_processes(self.run.id, 0)
        output = Path(f"/proc/{ranks[0]}/root{self.run.workspace().folder.output}")
        self.hit(ranks, signal.SIGSTOP)
        newest = max(output.glob("step-*.pt"), key=step_of)
        torn = output / f"step-{step_of(newest) + SAVE_EVERY}.pt"
        torn.write_bytes(newest.read_bytes()[: self.rng.randrange(70_000)])
        os.chown(torn, newest.stat().st_uid, -1)
        return self.hit(ranks, signal.SIGKILL)

    def kill_both(self):
        """A rank, and then the controller in the middle of recovering from that."""
        self.kill_rank()
        time.sleep(self.rng.uniform(0, 4))
        self.kill_controller()
        return True

    def preempt(self):
        kind = self.run.config.cluster.type
        if kind == "slurm":
            self.place.ssh("sbatch -w n3 --exclusive -o /dev/null --wrap true")
        elif kind == "kubernetes":
            pods = [
                pod["metadata"]["name"] for pod in self.place.objects("pods") if self.run.id in pod["metadata"]["name"]
            ]
            self.place.evict(self.rng.choice(pods))
        else:
            self.hit(agent_processes(self.run.id, self.rng.randrange(2))[:1], signal.SIGTERM)
        return True

    def hit(self, pids, number):
        assert pids, "the fault found nothing to hit"
        processes.send(pids, number)
        return True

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

    def suffer(self, fault):
        saved = eventually(lambda: time.sleep(0.3) or self.announced()[:-1], 300, "training")[-1]
        time.sleep(self.rng.uniform(0, 1.5))
        attempts, struck = len(self.run.read().attempts), time.time()
        self.tally[fault] += 1
        if getattr(self, fault)():
            self.tally["expected attempts"] += 1
            following = eventually(
                lambda: [a for a in self.run.read().attempts[attempts:] if a.job_id],
                300,
                f"a relaunch of {self.run.id} after {fault}",
            )[0]
            self.delays.append(following.submitted_at.timestamp() - struck - STALL_SECONDS * (fault == "freeze_rank"))
            self.tally["lost checkpoints"] += not following.resumed_from or step_of(following.resumed_from) < saved

    def watch_for_duplicates(self):
        while not self.run.read().collected:
            trainers = [variables_of(pid) for pid in processes.named("python", processes_of(self.run.id))]
            jobs = {(seen.get("TRAINFLOW_ATTEMPT"), seen.get("MASTER_PORT")) for seen in trainers if "RANK" in seen}
            self.tally["duplicate jobs"] |= len(jobs) > 1
            self.tally["runs seen training"] |= bool(jobs)  # Or the line above could see no duplicate either.
            time.sleep(0.5)

    def play(self, faults, weights):
        threading.Thread(target=self.watch_for_duplicates, daemon=True).start()
        for fault in faults:
            self.suffer(fault)
        self.controller.join(600)
        record, tally = self.run.read(), self.tally
        tally["runs"] = 1
        tally["failed runs"] = record.state != "succeeded"
        tally["unexplained relaunches"] = len(record.attempts) - 1 - tally.pop("expected attempts", 0)
        tally["orphans"] = len(processes_of(record.run_id)) + len(self.left_with_scheduler())
        if record.config["cluster"]["type"] == "slurm":
            names = self.place.ssh("squeue -h -t all -o %j").split()
            tally["duplicate jobs"] += sum(names.count(name) > 1 for name in set(names) if record.run_id in name)
        if record.state == "succeeded":
            path = Path(record.checkpoint.path)
            whole = record.checkpoint.files[path.name] == hashlib.sha256(path.read_bytes()).hexdigest()
            tally["false successes"] = not whole or record.checkpoint.step != self.steps
            tally["runs with other weights"] = weights_of(path) != weights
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


FAULTS = (
    "kill_rank",
    "freeze_rank",
    "kill_agent",
    "kill_node",
    "kill_while_saving",
    "preempt",
    "kill_controller",
    "drop_connections",
    "kill_both",
)
BACK_ENDS = ("slurm", "ssh", "kubernetes")
VIOLATIONS = (
    "duplicate jobs",
    "orphans",
    "lost checkpoints",
    "false successes",
    "failed runs",
    "runs with other weights",
)


def step_of(path):
    return int(re.search(r"step-(\d+)\.pt$", str(path))[1])


def weights_of(path):
    import torch  # Here, since every controller imports this module anew.

    return {name: tensor.numpy().tobytes() for name, tensor in torch.load(path)["network"].items()}


def faults_for(back_end, count, seed):
    """All kinds in a shuffled order, again and again.

    Each back end starts a third further into the order, so that three faults on each already cover every kind.
    """
    rng, start, faults = random.Random(seed), BACK_ENDS.index(back_end) * len(FAULTS) // len(BACK_ENDS), []
    while len(faults) < count:
        order = rng.sample(FAULTS, len(FAULTS))
        faults += order[start:] + order[:start]
    return faults[:count]


def campaign(count, seed):
    """`count` faults on each back end. Returns the tally and the delays from fault to resubmission."""
    per_run = min(count, FAULTS_PER_RUN)
    steps, bed = STEPS_PER_FAULT * (per_run + 1), SlurmBed()
    with laboratory() as base, KubernetesBed().namespace() as namespace:
        weights = weights_of(base.train(resources={"processes_per_node": 2}, **model(steps, 0)).checkpoint.path)
        places = {
            "slurm": (bed, bed.slurm(setup=WITH_THIS_PYTHON)),
            "ssh": (bed, bed.hosts(setup=WITH_THIS_PYTHON)),
            "kubernetes": (namespace, namespace.cluster_with_this_machine()),
        }

        def on(name):
            rng, (place, keys), lab = random.Random(f"{seed} {name}"), places[name], Lab(base.folder / name)
            lab.cluster(keys, place.connection, name)
            faults, trials = faults_for(name, count, seed), []
            for start in range(0, count, per_run):
                trials.append(trial := Trial(lab, place, rng, steps))
                trial.play(faults[start : start + per_run], weights)
            return trials

        with ThreadPoolExecutor(3) as pool:
            trials = [trial for found in pool.map(on, BACK_ENDS) for trial in found]
    tally = collections.Counter()
    for trial in trials:
        tally.update({name: int(number) for name, number in trial.tally.items()})
    return tally, [delay for trial in trials for delay in trial.delays]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--faults", type=int, default=21, help="on each back end")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    tally, delays = campaign(arguments.faults, arguments.seed)
    for name, number in sorted(tally.items()):
        print(f"{name}: {number}")
    print(f"to resubmission: median {statistics.median(delays):.1f} s, longest {max(delays):.1f} s, of {len(delays)}")
    sys.exit(any(tally[name] for name in VIOLATIONS))
