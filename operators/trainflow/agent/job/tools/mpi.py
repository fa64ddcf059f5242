"""What differs between Open MPI, MPICH and Intel MPI, which is known only once `setup` has run."""

from __future__ import annotations

import os
import re
import subprocess

from trainflow.agent.files import AgentError
from trainflow.agent.job.tools.shims import RSH

_ENVIRONMENT = {
    "OMPI_MCA_plm_rsh_agent": RSH,
    "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
    "PRTE_MCA_plm_ssh_agent": RSH,
    "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
    # A rank's loader and maths threads need more than the one core that Open MPI would bind it to.
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "HYDRA_LAUNCHER": "ssh",
    "HYDRA_LAUNCHER_EXEC": RSH,
    "I_MPI_HYDRA_BOOTSTRAP": "ssh",
    "I_MPI_HYDRA_BOOTSTRAP_EXEC": RSH,
    # Each node has run `setup` itself; the first node's variables must not replace its own.
    "HYDRA_ENV": "none",
    "I_MPI_HYDRA_ENV": "none",
}
# Slurm 23.11 and later set these in every job, as do some sites' modules, to have mpirun start its daemons with srun.
_BOOTSTRAP = re.compile(r"(I_MPI_)?HYDRA_(BOOTSTRAP|LAUNCHER|RMK).*")
_THROUGH_SLURM = re.compile(r"slurm|(.*/)?srun|.*--external-launcher.*")


def through_agents(env: dict[str, str]) -> dict[str, str]:
    """`env` with the settings that make any mpirun start its daemons through the job's agents."""
    for_slurm = [name for name in env if _BOOTSTRAP.fullmatch(name) and _THROUGH_SLURM.fullmatch(env[name])]
    return {**_ENVIRONMENT, **{name: value for name, value in env.items() if name not in for_slurm}}


def without_scheduler(env: dict[str, str]) -> dict[str, str]:
    """An mpirun that sees Slurm would ask it for nodes that the agents already hold."""
    return {name: value for name, value in env.items() if not name.startswith("SLURM")}


def complete(argv: list[str], env: dict[str, str], addresses: list[str], slots: int, folder: str) -> list[str]:
    """`argv` with a hostfile in the format that this mpirun reads."""
    try:
        version = subprocess.run([argv[0], "--version"], env=env, capture_output=True).stdout
    except OSError:
        raise AgentError(f"{argv[0]} was not found; load MPI in 'setup', or set launcher.program") from None
    intel = b"Intel(R) MPI" in version
    hydra = intel or b"HYDRA" in version
    hostfile = os.path.join(folder, "mpi-hosts")
    with open(hostfile, "w") as file:
        file.writelines(f"{address}:{slots}\n" if hydra else f"{address} slots={slots}\n" for address in addresses)
    # Intel MPI heeds the counts only in a machine file. Given a hostfile, it fills all the cores of the first node.
    options = (
        ["-machinefile" if intel else "-f", hostfile, "-localhost", addresses[0]] if hydra else ["--hostfile", hostfile]
    )
    return [argv[0], *options, *argv[1:]]
