"""The launchers. Each is a function from an attempt to the processes that it consists of."""

import posixpath
from collections.abc import Callable, Iterator

from trainflow.agent.launch import Process
from trainflow.agent.shims import RANK
from trainflow.launchers.attempt import Attempt


def _ranks(attempt: Attempt, started_by: str | None = None) -> Iterator[Process]:
    model = attempt.config.model
    for rank in range(model.world_size):
        node, local = divmod(rank, model.processes_per_node)
        env = {
            "RANK": str(rank),
            "LOCAL_RANK": str(local),
            "GROUP_RANK": str(node),
            "WORLD_SIZE": str(model.world_size),
            "LOCAL_WORLD_SIZE": str(model.processes_per_node),
            "MASTER_ADDR": "${MASTER_ADDR}",
            "MASTER_PORT": "${MASTER_PORT}",
        }
        yield Process(node, f"rank-{rank}", rank, "command", env=env, started_by=started_by)


def _tool(attempt: Attempt, node: int, name: str, before: list[str], after: tuple[str, ...] = ()) -> Process:
    launcher = attempt.config.model.launcher
    words = (launcher.program or name, *launcher.args, *after, posixpath.join(attempt.folder.shims, RANK))
    program, *rest = (word.replace("$", "$$") for word in words)
    return Process(node, name, argv=[program, *before, *rest])


def _torchrun(attempt: Attempt) -> Iterator[Process]:
    model = attempt.config.model
    for node in range(model.nodes):
        options = [f"--nnodes={model.nodes}", f"--nproc_per_node={model.processes_per_node}", f"--node_rank={node}"]
        options += ["--master_addr=${MASTER_ADDR}", "--master_port=${MASTER_PORT}", "--max_restarts=0"]
        yield _tool(attempt, node, "torchrun", options, ("--no_python",))
    yield from _ranks(attempt, "torchrun")


def _msrun(attempt: Attempt) -> Iterator[Process]:
    model = attempt.config.model
    # msrun starts nothing but Python.
    through_python = ("python", "-ISc", "import os, sys; os.execv(sys.argv[1], sys.argv[1:])")
    for node in range(model.nodes):
        options = [f"--worker_num={model.world_size}", f"--local_worker_num={model.processes_per_node}"]
        options += [f"--node_rank={node}", "--master_addr=${MASTER_ADDR}", "--master_port=${MASTER_PORT}"]
        yield _tool(attempt, node, "msrun", [*options, "--join=True", "--log_dir=${NODE_DIR}/msrun"], through_python)
    yield from _ranks(attempt, "msrun")


def _mpi(attempt: Attempt) -> Iterator[Process]:
    """The agent adds the hostfile, whose form depends on which MPI `setup` has loaded."""
    yield _tool(attempt, 0, "mpirun", ["-np", str(attempt.config.model.world_size)])
    yield from _ranks(attempt, "mpirun")


def _ascend(attempt: Attempt) -> Iterator[Process]:
    model = attempt.config.model
    for process in _ranks(attempt):
        env = {
            **process.env,
            "RANK_ID": str(process.rank),
            "RANK_SIZE": str(model.world_size),
            "DEVICE_ID": "${DEVICE_ID}",
            "DEVICE_NUM": str(model.processes_per_node),
            "RANK_TABLE_FILE": "${NODE_DIR}/rank_table.json",
            "MINDSPORE_HCCL_CONFIG_PATH": "${NODE_DIR}/rank_table.json",
        }
        folder = (model.launcher.rank_dir or "rank{rank}").format(rank=process.rank)
        yield process._replace(env=env, cwd=posixpath.join(attempt.run.output, folder))


def _nodes(attempt: Attempt) -> Iterator[Process]:
    model = attempt.config.model
    for node in range(model.nodes):
        command = "worker_command" if node and model.launcher.worker_command else "command"
        env = {
            "NODE_NUM": str(model.nodes),
            "NODE_RANK": str(node),
            "MASTER_ADDR": "${MASTER_ADDR}",
            "MASTER_PORT": "${MASTER_PORT}",
        }
        yield Process(node, f"rank-{node}", node, command, env=env)


def _script(attempt: Attempt) -> Iterator[Process]:
    yield Process(0, "rank-0", 0, "command")


LAUNCHERS: dict[str, Callable[[Attempt], Iterator[Process]]] = {
    "ranks": _ranks,
    "torchrun": _torchrun,
    "msrun": _msrun,
    "mpi": _mpi,
    "ascend": _ascend,
    "nodes": _nodes,
    "script": _script,
}
