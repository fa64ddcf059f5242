"""A run of the campaign that may use all back ends, and is made to move between them."""

import contextlib
import time

from benchmarks.campaign.trial import Trial
from tests.beds import eventually
from tests.beds.kubernetes import faults as kubernetes
from tests.lab import in_background
from tests.moves import move
from trainflow.runs.attempts import ending

MOVES = ("drain", "drain_and_kill_the_controller", "refuse_the_relaunch")
WITH_MOVES = (*MOVES, *MOVES, "kill_rank", "kill_while_saving", "preempt")


class Roaming(Trial):
    def __init__(self, lab, places, *others):
        super().__init__(lab, None, *others)
        self.places = places
        self._follow(self.run.read().cluster)

    def drain(self, meanwhile=lambda: None):
        target = self.rng.choice([name for name in self.places if name != self.run.config.model.cluster])
        move(self.lab, self.run, target)
        meanwhile()
        self.tally["wrong clusters"] += self._await_move() != target
        return 1

    def drain_and_kill_the_controller(self):
        return self.drain(lambda: (time.sleep(self.rng.uniform(0, 6)), self.kill_controller()))

    def refuse_the_relaunch(self):
        """The job dies. Then a quota is full, a QOS allows no submission, or another run holds the hosts."""
        source = self.run.config.model.cluster
        with self._no_room():
            self.kill_job()
            self.tally["wrong clusters"] += self._await_move() != next(name for name in self.places if name != source)
        return 2

    @contextlib.contextmanager
    def _no_room(self):
        kind, place = self.run.config.cluster.type, self.place
        if kind == "kubernetes":
            with kubernetes.quota_used_up(place, "services"):
                yield
        elif kind == "slurm":
            place.limit_submitted_jobs(0)
            yield
            place.limit_submitted_jobs(-1)
        else:
            other = self.lab.stage("other", cluster="ssh", command="sleep 600", resources={"nodes": 2})
            ended = in_background(lambda: self.lab.drive(other))
            eventually(lambda: other.read().live_job)
            yield
            ending.cancel(other)
            ended.result()

    def _await_move(self):
        source = self.run.config.model.cluster
        eventually(lambda: time.sleep(0.5) or self.run.read().cluster != source, 400, "the run to move")
        self.tally[f"moves from {source}"] += 1
        return self._follow(self.run.read().cluster)

    def _follow(self, cluster):
        self.run.config, self.place = self.run.config.on(cluster), self.places[cluster]
        return cluster

    def check_jobs(self, record):
        orphans = 0
        for cluster in self.places:
            self._follow(cluster)
            super().check_jobs(record)
            orphans += self.tally["orphans"]
        self.tally["orphans"] = orphans
