"""How soon all ranks run again after one has died, and whether one leader keeps up with many agents."""

import contextlib
import os
import signal
import subprocess
import time

import psutil

from benchmarks.measure import compare, install_peers, laboratory, report
from tests.beds import WITH_THIS_PYTHON, eventually
from tests.beds.slurm import SlurmBed
from tests.crowd import crowd_in
from tests.lab import agent_processes, rank_processes
from trainflow.agent import processes
from trainflow.runs.attempts import ending

RANKS = 4
ROUNDS = 9
LINES = 2000
# It notes when it starts, saves a checkpoint, and dies when a file with its rank appears.
PROGRAM = """
    import os, sys, time, zipfile
    folder, rank = sys.argv[1], os.environ["RANK"]
    with open(f"{folder}/starts", "a") as file:
        print(time.time(), file=file)
    if rank == "0":
        with zipfile.ZipFile(f"{sys.argv[2]}/step-{int(time.time())}.pt", "w") as save:
            save.writestr("data", bytes(1 << 20))
    while not os.path.exists(f"{folder}/die-{rank}"):
        time.sleep(0.2)
    os.remove(f"{folder}/die-{rank}")
    with open(f"{folder}/death", "w") as file:
        print(time.time(), file=file)
    os.kill(os.getpid(), 9)
"""
TOOLS = {
    "torchrun --max-restarts": "torchrun",
    "ft_launcher": "python -m nvidia_resiliency_ext.fault_tolerance.launcher --ignore-missing-fault-tol-cfg "
    "--ft-enable-nic-monitor false --ft-restart-check-interval 0.05",
}


class Group:
    """Four ranks that share a folder."""

    def __init__(self, bed, name):
        self.inside, self.folder, self.deaths = f"/srv/shared/{name}", bed.path(f"/srv/shared/{name}"), 0
        self.folder.mkdir()
        self.folder.chmod(0o777)

    def started(self):
        starts = self.folder / "starts"
        moments = [float(line) for line in starts.read_text().split()] if starts.exists() else []
        return len(moments) >= RANKS and max(moments)

    def restart(self):
        eventually(self.started, 120)
        time.sleep(3)
        (self.folder / "starts").unlink()
        (self.folder / f"die-{self.deaths % RANKS}").touch()
        self.deaths += 1
        return eventually(self.started, 120) - float((self.folder / "death").read_text())


@contextlib.contextmanager
def under(tool, bed, lab, port):
    """The c10d rendezvous is the one with which a failure on one node restarts the other's ranks too."""
    group = Group(bed, f"peer-{port}")
    (group.folder / "train.py").write_text((lab.folder / "code/model/train.py").read_text())
    peers = install_peers("ft", "nvidia-resiliency-ext==0.4.1", "defusedxml==0.7.1", "nvidia-ml-py==13.620.70")
    options = f"--nnodes 2 --nproc-per-node 2 --max-restarts 99 --monitor-interval 0.05 --rdzv-endpoint n1:{port}"
    command = (
        f"{WITH_THIS_PYTHON} PYTHONPATH={peers}; cd {group.inside}; echo $$ >$HOSTNAME; "
        f"exec {tool} {options} --rdzv-backend c10d --rdzv-conf last_call_timeout=1 train.py . . >$HOSTNAME.log 2>&1"
    )
    logins = [subprocess.Popen(["ssh", "-F", bed.ssh_config, node, command]) for node in ("n1", "n2")]
    try:
        yield group
    finally:
        for node, login in zip(("n1", "n2"), logins, strict=True):
            bed.ssh(f"kill $(cat {group.inside}/{node})", node, check=False)
            login.wait()


def beside_peers(lab, bed):
    ours = Group(bed, "ours")
    lab.cluster(bed.slurm(setup=WITH_THIS_PYTHON), bed.connection)
    keys = {"resources": {"nodes": 2, "processes_per_node": 2}, "checkpoints": {"pattern": "step-{step}.pt"}}
    run, result = lab.start(program=PROGRAM, command=f"python train.py {ours.inside} {{{{ output_dir }}}}", **keys)
    for port, (name, tool) in enumerate(TOOLS.items(), 29400):
        with under(tool, bed, lab, port) as theirs:
            compare(
                f"From a rank's death to 4 ranks started, beside {name}",
                ours.restart,
                theirs.restart,
                1.0,
                rounds=ROUNDS,
            )
    ending.cancel(run)
    assert len({attempt.job_id for attempt in result.result().attempts}) == 1


def with_many_agents(lab, nodes):
    command = f"seq -f 'rank %g of a talkative program' {LINES}; echo up in $TRAINFLOW_ATTEMPT; exec sleep 600"
    run, result = lab.start(command=command, resources={"nodes": nodes})
    folder = run.workspace().folder

    def all_are_up(number):
        logs = [folder.attempt(number).log(f"rank-{rank}") for rank in range(nodes)]
        size = os.path.exists(logs[0]) and os.path.getsize(logs[0])
        return size > LINES * 30 and all(os.path.exists(log) and os.path.getsize(log) == size for log in logs) and logs

    eventually(lambda: all_are_up(1), 600)
    leader = psutil.Process(agent_processes(run.id, 0)[-1])
    before = sum(leader.cpu_times()[:2])
    time.sleep(30)
    share = (sum(leader.cpu_times()[:2]) - before) / 30
    victims = rank_processes(run.id, nodes // 2)
    struck = time.time()
    processes.send(victims, signal.SIGKILL)
    logs = eventually(lambda: all_are_up(2), 600)
    seconds, memory = max(map(os.path.getmtime, logs)) - struck, leader.memory_info().rss >> 20
    relayed = os.path.getsize(folder.attempt(2).output) / sum(map(os.path.getsize, logs))
    ending.cancel(run)
    assert [(each.cause, each.in_job_of) for each in result.result().attempts] == [("killed", None), ("cancelled", 1)]
    finding = f"restarted in {seconds:.1f} s; the leader uses {share:.1%} of a core and {memory} MB"
    report(f"{nodes} agents", f"{finding}, and relays {relayed:.1%} of the output")


def main():
    with laboratory() as lab:
        with SlurmBed.temporary("restarts") as bed:
            beside_peers(lab, bed)
        with crowd_in(lab):
            for nodes in (32, 256):
                with_many_agents(lab, nodes)
