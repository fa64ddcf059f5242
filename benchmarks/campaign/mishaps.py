"""Each fault that the campaign injects into a run that is training."""

import os
import re
import signal
import time
from pathlib import Path

from tests.beds import REPOSITORY, eventually, output_of
from tests.beds.kubernetes import faults as kubernetes
from tests.lab import agent_processes, in_background, processes_of, rank_processes, variables_of
from tests.proxy import HANG_UP
from trainflow.admin.gc import clean_up
from trainflow.agent import processes
from trainflow.agent.protocol.layout import AttemptFolder
from trainflow.runs.attempts import ending
from trainflow.runs.retrying import until_reachable

DIGITS = REPOSITORY / "examples/data/digits.csv"
SAVE_EVERY = 25
CUT_UPLOADS = 6
OUTAGE_SECONDS = 13
PAUSE_SECONDS = 58
HANGING_SETUP = 'if ls "$TRAINFLOW_OUTPUT_DIR/$TRAINFLOW_JOB.hang" 2>/dev/null; then sleep 600; fi'
SICK = "/tmp/sick-$TRAINFLOW_RUN_ID"
ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered\n"
BLAMING = ("break_a_device", "fail_the_health_check")
FAULTS = (
    *("kill_rank", "freeze_rank", "kill_agent", "kill_node", "kill_while_saving", "preempt", "kill_both"),
    *("kill_controller", "drop_connections", "refuse_the_store", "stall_the_scheduler", "garble_files"),
    *("purge_data", "leave_no_room", "spoil_the_relaunch", "kill_job", *BLAMING),
)
ON_A_NETWORK_FILE_SYSTEM = (*FAULTS, "pause_the_file_system")
WHILE_TRAINING_GOES_ON = ("refuse_the_store", "stall_the_scheduler", "pause_the_file_system")


def step_of(path):
    return int(re.search(r"step-(\d+)\.pt$", str(path))[1])


class Mishaps:
    """Each fault is a method that returns how many attempts it ends."""

    def kill_controller(self):
        self.controller.kill_and_restart()
        return 0

    def drop_connections(self):
        if self.run.config.cluster.type == "kubernetes":
            with self.place.cut_off():
                time.sleep(2)
        else:
            self.hit(self.named("ssh", lambda: self.controller.pids), signal.SIGKILL)
        return 0

    def kill_rank(self):
        return self.hit(rank_processes(self.run.id, self.rng.randrange(2)), signal.SIGKILL)

    def freeze_rank(self):
        """The other rank goes on printing."""
        self.hung[self.attempt] = rank = self.rng.randrange(2)
        return self.hit(rank_processes(self.run.id, rank), signal.SIGSTOP)

    def kill_agent(self):
        return self.hit(agent_processes(self.run.id, self.rng.randrange(2))[-1:], signal.SIGKILL)

    def kill_node(self):
        node = self.rng.randrange(2)
        return self.hit(agent_processes(self.run.id, node) + rank_processes(self.run.id, node), signal.SIGKILL)

    def kill_job(self):
        """Every agent at once, so that only a new job can go on."""
        return self.hit(processes_of(self.run.id), signal.SIGKILL)

    def break_a_device(self):
        ranks = rank_processes(self.run.id, rank := self.rng.randrange(2))
        self.bad[self.attempt] = self.machine_of(rank)
        Path(f"/proc/{ranks[0]}/fd/2").write_text(ECC)
        return self.hit(ranks, signal.SIGKILL)

    def fail_the_health_check(self):
        """A rank dies on a node that then fails its check."""
        self.bad[self.attempt] = self.machine_of(rank := self.rng.randrange(2))
        self.as_seen_by(rank, SICK.replace("$TRAINFLOW_RUN_ID", self.run.id)).touch()
        return self.hit(rank_processes(self.run.id, rank), signal.SIGKILL)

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
        kind, node = self.run.config.cluster.type, self.rng.randrange(2)
        if kind == "slurm":
            self.place.ssh(f"sbatch -w {self.host_of(node)} --exclusive -o /dev/null --wrap true")
        elif kind == "kubernetes":
            pods = {pod["spec"].get("hostname"): pod["metadata"]["name"] for pod in self.place.objects("pods")}
            self.place.evict(pods[self.host_of(node)])
        else:
            self.hit(agent_processes(self.run.id, node)[:1], signal.SIGTERM)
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
        if kind == "slurm":
            frozen = self.named("slurmctld", lambda: [int((self.place.state / "login/pid").read_text())])
        else:
            frozen = self.named("ssh", lambda: self.controller.pids)
        self.hit(frozen, signal.SIGSTOP)
        time.sleep(OUTAGE_SECONDS)
        self.hit(frozen, signal.SIGCONT)
        return 0

    def garble_files(self):
        """The stop file gives I/O errors for a while, `shown` is left empty, and `gc` runs meanwhile."""
        attempt, agent = self.run.workspace().folder.attempt(self.attempt), agent_processes(self.run.id, 0)[-1]
        job = re.search(r"[^\0]+(?=/agent.pyz)", Path(f"/proc/{agent}/cmdline").read_text())[0]
        stop = self.as_seen_by(0, AttemptFolder(job).stop)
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
        ending.cancel(
            until_reachable(lambda: self.lab.stage("twin", command="true", data=data, resources={"nodes": 2}))
        )
        return 1

    def leave_no_room(self):
        """The job dies while a quota is full, a QOS allows no submission, or another run waits for the hosts."""
        kind = self.run.config.cluster.type

        def kill_and_await_refusal():
            self.kill_job()
            eventually(lambda: len((record := self.run.read()).attempts) > self.attempt and record.waiting, 400)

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
            self.kill_job()
        return 1

    def spoil_the_relaunch(self):
        """The job dies. Then a kubelet refuses a new pod, or `setup` hangs."""
        if self.run.config.cluster.type == "kubernetes":
            with kubernetes.refused_by_a_kubelet(self.place):
                self.kill_job()
                eventually(lambda: any(attempt.cause for attempt in self.run.read().attempts[self.attempt :]), 300)
        else:
            mark = f"{self.run.workspace().folder.output}/{self.run.id}-{self.attempt + 1}.hang"
            for rank in range(2):
                self.as_seen_by(rank, mark).touch()
            self.kill_job()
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

    def host_of(self, rank):
        return output_of("nsenter", "--uts", "--target", rank_processes(self.run.id, rank)[0], "hostname")

    def machine_of(self, rank):
        return variables_of(rank_processes(self.run.id, rank)[0]).get("TRAINFLOW_MACHINE") or self.host_of(rank)

    def named(self, name, ancestors):
        return eventually(lambda: processes.named(name, processes.descendants(*ancestors())))

    def hit(self, pids, number):
        assert pids, "the fault found nothing to hit"
        processes.send(pids, number)
        return 1
