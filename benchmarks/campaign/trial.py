"""One run of the campaign: strikes it while it trains, and then checks what became of it."""

import collections
import contextlib
import hashlib
import io
import re
import threading
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.campaign.mishaps import BLAMING, WHILE_TRAINING_GOES_ON, Mishaps, step_of
from tests.beds import eventually
from tests.lab import processes_of, rank_processes, variables_of
from trainflow.agent import processes

STALL_SECONDS = 40
STEPS_PER_FAULT = 150
STEPS_PER_OUTAGE = 450
VIOLATIONS = (
    *("duplicate jobs", "orphans", "lost checkpoints", "lost logs", "false successes", "failed runs"),
    *("unexplained relaunches", "runs with other weights", "wrong blame", "hung ranks not named"),
)
_HELD_UP_ON_PURPOSE = ("leave_no_room", "spoil_the_relaunch", "refuse_the_relaunch")


class Blow(NamedTuple):
    fault: str
    struck: float
    saved: int
    """The newest step that was surely saved by then."""
    following: int
    """The attempt that should train next."""


def weights_of(path):
    import torch  # Here, since every controller imports this module anew.

    return {name: tensor.numpy().tobytes() for name, tensor in torch.load(path)["network"].items()}


class Trial(Mishaps):
    """Only the run's controller reaches the store through `proxy`."""

    def __init__(self, lab, place, rng, steps, controller, proxy):
        self.lab, self.place, self.rng, self.steps = lab, place, rng, steps
        self.controller, self.run, self.proxy = controller, controller.run, proxy
        self.attempt, self.blows, self.hung, self.bad = 1, [], {}, {}
        self.tally = collections.Counter()
        self.delays = collections.defaultdict(list)

    def play(self, faults, weights):
        """Takes from `faults` for as long as the run has steps left."""
        threading.Thread(target=self.watch_for_duplicates, daemon=True).start()
        while faults and (saved := eventually(self.saved, 600, f"attempt {self.attempt} of {self.run.id} to train")):
            if not (fault := next((fault for fault in faults if self.can_take(fault, saved)), None)):
                break
            faults.remove(fault)
            self.suffer(fault, saved)
        with self.uploads_cut() as cut:
            is_green = self.controller.wait()
        record = self.run.read()
        print(record.run_id, record.state, [each.cause for each in record.attempts], record.error or "", flush=True)
        self.tally.update({"runs": 1, "cut uploads": len(cut), "failed runs": not is_green})
        self.check_jobs(record)
        if is_green:
            self.check_attempts(record)
            self.check_result(record, weights)

    def can_take(self, fault, saved):
        """The beds have one node to spare."""
        needed = STEPS_PER_OUTAGE if fault in WHILE_TRAINING_GOES_ON else STEPS_PER_FAULT
        return saved + needed + STEPS_PER_FAULT <= self.steps and not (self.bad and fault in BLAMING)

    def saved(self):
        """The newest step that the expected attempt has saved. It announces each just before saving it."""
        time.sleep(0.3)
        with contextlib.suppress(IndexError, OSError):
            pid = rank_processes(self.run.id, 0)[0]
            if (number := int(variables_of(pid).get("TRAINFLOW_ATTEMPT", 0))) >= self.attempt:
                log = Path(f"/proc/{pid}/root{self.run.workspace().folder.attempt(number).log('rank-0')}")
                self.attempt = number
                return int(re.findall(r"^step (\d+)", log.read_text(), re.M)[-2])
        record = self.run.read()
        assert record.state == "running", record.error or "the run ended before its faults did"
        return None

    def suffer(self, fault, saved):
        time.sleep(self.rng.uniform(0, 1.5))
        struck = time.time()
        print(f"{time.strftime('%T')} {self.run.id}, attempt {self.attempt}, step {saved}, {fault}", flush=True)
        self.tally[fault] += 1
        if ended := getattr(self, fault)():
            self.tally["expected attempts"] += ended
            self.attempt += ended
            self.blows.append(Blow(fault, struck, saved, self.attempt))

    def watch_for_duplicates(self):
        while not self.tally["runs"]:
            trainers = [variables_of(pid) for pid in processes.named("python", processes_of(self.run.id))]
            jobs = {(seen.get("TRAINFLOW_ATTEMPT"), seen.get("MASTER_PORT")) for seen in trainers if "RANK" in seen}
            self.tally["duplicate jobs"] |= len(jobs) > 1
            self.tally["runs seen training"] |= bool(jobs)  # Or the line above could see no duplicate either.
            time.sleep(0.5)

    def check_jobs(self, record):
        kind, left = self.run.config.cluster.type, []
        if kind == "kubernetes":
            left = [item["metadata"]["name"] for item in self.place.objects()]
        elif kind == "slurm":
            left, names = (self.place.ssh(f"squeue -h {which} -o %j").split() for which in ("", "-t all"))
            self.tally["duplicate jobs"] += sum(names.count(name) > 1 for name in set(names) if record.run_id in name)
        self.tally["orphans"] = len(processes_of(record.run_id)) + sum(record.run_id in name for name in left)

    def check_attempts(self, record):
        tally, attempts = self.tally, {each.number: each for each in record.attempts}
        tally["unexplained relaunches"] = abs(len(attempts) - 1 - tally.pop("expected attempts", 0))
        blamed = {number: list(each.blamed) for number, each in attempts.items() if each.blamed}
        tally["wrong blame"] = blamed != {number: [machine] for number, machine in self.bad.items()}
        tally["hung ranks not named"] = sum(attempts[number].failed_rank != rank for number, rank in self.hung.items())
        for blow in self.blows:
            following = attempts[blow.following]
            tally["lost checkpoints"] += not following.resumed_from or step_of(following.resumed_from) < blow.saved
            if blow.fault not in _HELD_UP_ON_PURPOSE and "stepped" in following.times:
                delay = following.times["stepped"] - blow.struck - STALL_SECONDS * (blow.fault == "freeze_rank")
                self.delays["in place" if following.in_job_of else "in a new job"].append(delay)

    def check_result(self, record, weights):
        saved = self.run.store.read(f"{self.run.checkpoints}/{record.checkpoint.label}/{record.checkpoint.name}")
        whole = record.checkpoint.files[record.checkpoint.name] == hashlib.sha256(saved).hexdigest()
        self.tally["false successes"] = not whole or record.checkpoint.step != self.steps
        log = self.run.store.read(f"{self.run.path}/logs/attempt-{len(record.attempts)}/rank-0.log") or b""
        self.tally["lost logs"] = f"step {self.steps}".encode() not in log
        self.tally["runs with other weights"] = weights_of(io.BytesIO(saved)) != weights
