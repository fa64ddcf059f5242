"""Ranks for which `jax.distributed.initialize()` needs no arguments."""

from collections.abc import Iterator

from trainflow.agent.protocol.launch import Launch, Process
from trainflow.agent.protocol.layout import AttemptFolder
from trainflow.launchers.ranks import ranks
from trainflow.spec.config import Config
from trainflow.spec.keys.launcher import Launcher
from trainflow.spec.keys.model import Model
from trainflow.spec.loading.validation import Problem, at

# As it exits, a rank that has raised waits five minutes for the others, which wait for it in a collective. All are
# then aborted alike.
_END_AFTER_AN_EXCEPTION = """\
import os, sys, threading, time

def end_after_an_exception():
    threading.main_thread().join()
    if hasattr(sys, "last_value") and "jax" in sys.modules:
        time.sleep(5)
        os._exit(1)

threading.Thread(target=end_after_an_exception, daemon=True).start()
"""


class Jax(Launcher):
    takes_bare_script = True

    def problems(self, model: Model) -> Iterator[Problem]:
        if (devices := model.resources.device_count) % model.processes_per_node:
            problem = f"{model.processes_per_node} ranks cannot share {devices} device(s) evenly; change one of the two"
            yield at(("resources", "processes_per_node"), problem)

    def configure(self, launch: Launch, config: Config, folder: AttemptFolder) -> Launch:
        processes = [each._replace(env=_variables(each, config.model)) for each in ranks(config.model)]
        return launch._replace(processes=processes, at_python_start=_END_AFTER_AN_EXCEPTION)


def _variables(process: Process, model: Model) -> dict[str, str]:
    rank, local, size = (process.env[name] for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))
    share = model.resources.device_count // model.processes_per_node
    devices = ",".join(str(int(local) * share + index) for index in range(share))
    return {
        **process.env,
        "JAX_COORDINATOR_ADDRESS": "${MASTER_ADDR}:${MASTER_PORT}",
        "JAX_NUM_PROCESSES": size,
        "JAX_PROCESS_ID": rank,
        **({"JAX_LOCAL_DEVICE_IDS": devices} if devices else {}),
        # JAX learns a rank only from a scheduler that it knows, and looks for Open MPI first.
        "OMPI_MCA_orte_hnp_uri": "0.0;tcp://${MASTER_ADDR}:${MASTER_PORT}",
        "OMPI_COMM_WORLD_SIZE": size,
        "OMPI_COMM_WORLD_RANK": rank,
        "OMPI_COMM_WORLD_LOCAL_RANK": local,
    }
