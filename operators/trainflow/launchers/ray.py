"""A Ray cluster for one job: a head, a worker on each other node, and the command on the head once all have joined.

Rank 0 is the command. Every other node's `ray start` is that node's rank, so a node that fails is named.
"""

from collections.abc import Iterator

from trainflow.agent.protocol.launch import Command, Launch, Process
from trainflow.agent.protocol.layout import AttemptFolder
from trainflow.spec.config import Config
from trainflow.spec.keys.fields import Text
from trainflow.spec.keys.launcher import Launcher
from trainflow.spec.keys.model import Model
from trainflow.spec.loading.validation import Problem, at

_VARIABLES = {
    "RAY_ADDRESS": "${MASTER_ADDR}:${MASTER_PORT}",
    "TRAINFLOW_NODE_ADDR": "${NODE_ADDR}",
    # Otherwise, anyone who can reach the head can run code as this user.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "${JOB_PASSWORD}",
}
# A port of 0 is any free one, so that two jobs can share a node.
_START = """\
exec ray start --block --disable-usage-stats --node-ip-address="$TRAINFLOW_NODE_ADDR" \\
  --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0"""
_AWAIT_THE_HEAD = 'until (: <"/dev/tcp/${RAY_ADDRESS%:*}/${RAY_ADDRESS##*:}") 2>/dev/null; do sleep 0.5; done'
_HEAD = f'{_START} --head --port="${{RAY_ADDRESS##*:}}" --include-dashboard=false "$@"'
_WORKER = f'{_AWAIT_THE_HEAD}\n{_START} --address="$RAY_ADDRESS" "$@"'
_DRIVER = f'{_AWAIT_THE_HEAD}\npython3 -c "$1" "$2" && exec "${{@:3}}"'
_AWAIT_THE_NODES = """\
import os, sys, time
import ray
ray.init(logging_level="error", log_to_driver=False)
wanted, deadline = int(os.environ["TRAINFLOW_NUM_NODES"]), time.monotonic() + int(sys.argv[1])
while (joined := sum(node["Alive"] for node in ray.nodes())) < wanted:
    if time.monotonic() > deadline:
        sys.exit(f"only {joined} of {wanted} nodes joined Ray; read their logs, or raise recovery.start_timeout")
    time.sleep(0.2)
"""


class Ray(Launcher):
    replaces = "ray symmetric-run"
    starts_every_rank = False
    takes_bare_script = True

    args: tuple[Text, ...] = ()
    """More arguments for `ray start`, on every node."""
    head_args: tuple[Text, ...] = ()
    """More arguments for `ray start --head`."""

    def problems(self, model: Model) -> Iterator[Problem]:
        if model.processes_per_node > 1:
            cure = "remove it, and give a node's CPUs as cpus_per_process"
            yield at(("resources", "processes_per_node"), f"Ray starts a node's processes itself; {cure}")

    def configure(self, launch: Launch, config: Config, folder: AttemptFolder) -> Launch:
        threads = launch.share(0).threads
        options = [*([f"--num-cpus={threads}"] if threads else []), *self.args]
        head = [word.replace("$", "$$") for word in ("bash", "-c", _HEAD, "ray", *options, *self.head_args)]
        before = ["bash", "-c", _DRIVER, "ray", _AWAIT_THE_NODES, str(launch.limits.start_timeout)]
        processes = [
            Process(0, "ray", argv=head, env=_VARIABLES),
            Process(0, "rank-0", 0, "command", env=_VARIABLES, before=before),
            *(Process(node, f"rank-{node}", node, "ray", env=_VARIABLES) for node in range(1, config.model.nodes)),
        ]
        commands = {**launch.commands, "ray": Command(["bash", "-c", _WORKER, "ray", *options])}
        return launch._replace(processes=processes, commands=commands, stop_workers=True)
