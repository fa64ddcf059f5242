"""Slurm's srun, on the first node, for MPI programs at sites that have no mpirun. It gives the ranks PMIx."""

from collections.abc import Iterator

from trainflow.agent.protocol.launch import Launch
from trainflow.agent.protocol.layout import AttemptFolder
from trainflow.launchers.tool import Tool
from trainflow.spec.config import Config
from trainflow.spec.keys.cluster import Cluster
from trainflow.spec.keys.model import Model
from trainflow.spec.loading.validation import Problem, at


class Srun(Tool):
    tool_name = "srun"
    replaces = "srun"
    calls_srun = True
    owned_options = r"--(nodes|ntasks(-per-node)?|nodelist|distribution|kill-on-bad-exit|wait)|-[NnwmKW]\d*"
    rank_variables = ("SLURM_PROCID",)

    def misfits(self, cluster: Cluster) -> Iterator[Problem]:
        if cluster.type in ("local", "ssh", "kubernetes"):
            yield at(("launcher",), "srun needs a Slurm cluster; choose one, or write 'launcher: mpi'")

    def options(self, model: Model) -> list[list[str]]:
        places = [f"--ntasks={model.world_size}", "--distribution=arbitrary", "--nodelist=${HOST_OF_EACH_RANK}"]
        # The job's agents hold its resources already, and decide what a failure means.
        shared = ["--overlap", "--cpu-bind=none", "--export=ALL", "--kill-on-bad-exit=0", "--wait=0"]
        return [["--mpi=pmix", *places, *shared]]

    def configure(self, launch: Launch, config: Config, folder: AttemptFolder) -> Launch:
        # srun hands on the first node's environment, which must not replace what `setup` left on the others.
        taken = r"(PMIX?|OMPI|SLURM_(PMIX|MPI))_.*|SLURM_STEP_?ID"
        return super().configure(launch, config, folder)._replace(taken_from_tool=taken, tool_is_srun=True)
