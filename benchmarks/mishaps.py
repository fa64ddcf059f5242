"""Each fault that the campaign injects into a run that is training."""

import os
import re
import signal
import time
from pathlib import Path

from tests.beds import REPOSITORY, eventually
from tests.beds.kubernetes import faults as kubernetes
from tests.lab import agent_processes, in_background, rank_processes
from tests.proxy import HANG_UP
from trainflow.admin.gc import clean_up
from trainflow.agent import processes
from trainflow.runs.attempts import ending

DIGITS = REPOSITORY / "examples/data/digits.csv"
SAVE_EVERY = 25
CUT_UPLOADS = 6
OUTAGE_SECONDS = 13
PAUSE_SECONDS = 58
HANGING_SETUP = 'if rm "$TRAINFLOW_OUTPUT_DIR/hang" 2>/dev/null; then sleep 600; fi'
FAULTS = (
    *("kill_rank", "freeze_rank", "kill_agent", "kill_node", "kill_while_saving", "preempt", "kill_both"),
    *("kill_controller", "drop_connections", "refuse_the_store", "stall_the_scheduler", "garble_files"),
    *("purge_data", "leave_no_room", "spoil_the_relaunch"),
)
ON_A_NETWORK_FILE_SYSTEM = (*FAULTS, "pause_the_file_system")
WHILE_TRAINING_GOES_ON = ("refuse_the_store", "stall_the_scheduler", "pause_the_file_system")


def step_of(path):
    return int(re.search(r"step-(\d+)\.pt$", str(path))[1])


class Mishaps:
    """Each fault is a method that returns how many attempts it ends."""

    def kill_controller(self):
        self.controller.kill()
        self.controller.join()
        self.restart_controller()
        return 0

    def drop_connections(self):
        if self.run.config.cluster.type == "kubernetes":
            with self.place.cut_off():
                time.sleep(2)
        else:
            clients = eventually(lambda: processes.named("ssh", processes.descendants(self.controller.pid)))
            self.hit(clients, signal.SIGKILL)
        return 0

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
        output = self.as_seen_by(0, self.run.workspace().folder.output)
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
        return 1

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
        return 1

    def refuse_the_store(self):
        with self.proxy.outage(503) as refused:
            time.sleep(OUTAGE_SECONDS)
            eventually(lambda: refused, what="a request to the store")
        return 0

    def stall_the_scheduler(self):
        """Kubernetes answers 429. slurmctld hangs, or else the connections to the hosts do."""
        kind = self.run.config.cluster.type
        if kind == "kubernetes":
            with kubernetes.throttled(self.place):
                time.sleep(OUTAGE_SECONDS)
            return 0
        top = int((self.place.state / "login/pid").read_text()) if kind == "slurm" else self.controller.pid
        name = "slurmctld" if kind == "slurm" else "ssh"
        frozen = eventually(lambda: processes.named(name, processes.descendants(top)))
        self.hit(frozen, signal.SIGSTOP)
        time.sleep(OUTAGE_SECONDS)
        self.hit(frozen, signal.SIGCONT)
        return 0

    def garble_files(self):
        """The stop file gives I/O errors for a while, `shown` is left empty, and `gc` runs meanwhile."""
        attempt = self.run.workspace().folder.attempt(len(self.run.read().attempts))
        stop = self.as_seen_by(0, attempt.stop)
        stop.symlink_to("/proc/self/mem")
        (empty := self.as_seen_by(0, f"{attempt.shown}.empty")).touch()
        empty.replace(self.as_seen_by(0, attempt.shown))
        time.sleep(2)
        stop.unlink()
        list(clean_up(self.run.workspace().backend, [self.run.store], lambda _: True, 0, False, False))
        return 0

    def purge_data(self):
        """A cached file is deleted. Another run then stages the same data while this one is relaunched."""
        self.as_seen_by(self.rng.randrange(2), self.run.read().data["digits"].path).unlink()
        self.kill_rank()
        data = {"digits": str(DIGITS)}
        ending.cancel(self.lab.stage("twin", command="true", data=data, resources={"nodes": 2}))
        return 1

    def leave_no_room(self):
        """A rank dies while a quota is full, a QOS allows no submission, or another run waits for the hosts."""
        kind, attempts = self.run.config.cluster.type, len(self.run.read().attempts)

        def kill_and_await_refusal():
            self.kill_rank()
            eventually(lambda: len((record := self.run.read()).attempts) > attempts and record.waiting, 400)

        if kind == "kubernetes":
            with kubernetes.quota_used_up(self.place, "services"):
                kill_and_await_refusal()
        elif kind == "slurm":
            self.place.limit_submitted_jobs(0)
            kill_and_await_refusal()
            self.place.limit_submitted_jobs(-1)
        else:
            other = self.lab.stage("other", command="sleep 5", resources={"nodes": 2})
            in_background(lambda: self.lab.drive(other))
            eventually(lambda: other.read().live_job)
            self.kill_rank()
        return 1

    def spoil_the_relaunch(self):
        """A rank dies. Then a kubelet refuses a new pod, or `setup` hangs."""
        attempts = len(self.run.read().attempts)
        if self.run.config.cluster.type == "kubernetes":
            with kubernetes.refused_by_a_kubelet(self.place):
                self.kill_rank()
                eventually(lambda: any(attempt.cause for attempt in self.run.read().attempts[attempts:]), 300)
        else:
            self.as_seen_by(0, f"{self.run.workspace().folder.output}/hang").touch()
            self.kill_rank()
        return 2

    def pause_the_file_system(self):
        with self.place.file_system_paused():
            time.sleep(PAUSE_SECONDS)
        return 0

    def uploads_cut(self):
        """For the end of a run: the store hangs up on the first uploads of checkpoints, and on those of logs."""
        left = {"/checkpoints/": CUT_UPLOADS, "/logs/": CUT_UPLOADS}

        def rule(request):
            for part, count in left.items():
                if count and request.method == "PUT" and part in request.path:
                    left[part] -= 1
                    return HANG_UP
            return None

        return self.proxy.faulty(rule)

    def as_seen_by(self, rank, path):
        return Path(f"/proc/{rank_processes(self.run.id, rank)[0]}/root{path}")

    def hit(self, pids, number):
        assert pids, "the fault found nothing to hit"
        processes.send(pids, number)
        return 1
