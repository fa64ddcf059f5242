"""Runs Slurm's commands on the login node, whatever the user's environment would make of them."""

import re
from collections.abc import Sequence
from functools import cached_property

from trainflow.agent.protocol.replies import Completed
from trainflow.backends.base import Caveat
from trainflow.errors import TrainflowError, Unreachable, last_line
from trainflow.spec.keys.cluster import Cluster
from trainflow.spec.templates.jinja import is_template
from trainflow.transport.channel import Channel, Transport
from trainflow.transport.remote import Remote

# Drops the user's filters, which would hide a job, and the variables of a job that Airflow itself runs in. Other
# SBATCH_ variables stay, as defaults. It is one line with no '!', so that csh passes it on.
_CLEAN = (
    "job=${SLURM_JOB_ID-}; for name in $(compgen -e S); do case $name in "
    'SQUEUE_*|SCANCEL_*|SACCT_*|SINFO_*|SBATCH_ARRAY_INX|SBATCH_WAIT|SBATCH_ERROR) unset "$name";; '
    "SLURM_CONF*|SLURM_JWT|SLURM_CLUSTERS) ;; "
    'SLURM_*|SRUN_*) [ -z "$job" ] || unset "$name";; esac; done'
)
_SBATCH_DEFAULTS_FOR_SRUN = (
    "for name in ACCOUNT PARTITION QOS RESERVATION CLUSTERS CONSTRAINT; do "
    'value=$(printenv SBATCH_$name) && export SLURM_$name="$value"; done'
)
# Options that srun lacks, or that would keep one short task from starting and talking at once.
_NOT_FOR_SRUN = re.compile(
    r"batch|begin|dependency|export.*|get-user-env|hold|ignore-pbs|input|kill-on-invalid-dep|mail-.*|nodes|n?tasks.*"
    r"|signal|time.*|wait-all-nodes"
)
_WAIT_SECONDS = 60


class Commands:
    def __init__(self, login: Remote) -> None:
        self.login = login
        self._needs_profile = False

    def run(self, *argv: str, cwd: str | None = None, profile: bool = False) -> Completed:
        """Some sites put Slurm on the PATH only in a login shell, and a job expects that shell's environment."""
        script = [f'{_CLEAN}; cd "$0" && exec "$@"', cwd or ".", *argv]
        if not (profile or self._needs_profile):
            done = self.login.run("bash", "--norc", "-c", *script, cwd=cwd)
            if done.code != 127:
                return done
            self._needs_profile = True
        return self.login.run("bash", "-lc", *script, cwd=cwd)

    def ask(self, *argv: str, fields: int) -> list[list[str]]:
        """The rows that squeue or sinfo prints, split at '|'."""
        done = self.run(*argv, "--noheader")
        if done.code:
            raise Unreachable(f"Slurm does not answer: {last_line(done.err)}")
        return [line.split("|", fields - 1) for line in done.out.splitlines() if line.count("|") >= fields - 1]

    @cached_property
    def users_clusters(self) -> str:
        """Where the user's profile sends jobs; empty for the login node's own cluster."""
        done = self.run("sh", "-c", 'echo; echo "clusters=${SLURM_CLUSTERS:-$SBATCH_CLUSTERS}"', profile=True)
        if done.code == 124:
            raise Unreachable(f"the login shell on {self.login.name} does not answer")
        return "".join(re.findall(r"^clusters=(.*)$", done.out, re.MULTILINE)[-1:])


class SrunTransport(Transport):
    """Runs a command on a compute node, in a short job of its own."""

    name = "a compute node"

    def __init__(self, login: Transport, cluster: Cluster) -> None:
        self._login = login
        self._options = [
            f"--{name}" if value is True else f"--{name}={value}"
            for name, value in cluster.slurm.items()
            if value is not False and not _NOT_FOR_SRUN.fullmatch(name) and not is_template(str(value))
        ]

    def open(self, argv: Sequence[str]) -> Channel:
        own = f"--job-name=trainflow-doctor --nodes=1 --ntasks=1 --time=10 --immediate={_WAIT_SECONDS}"
        own += " --export=ALL --mpi=none --unbuffered --quiet --chdir=/"
        # Time limits differ by partition, and one that is too long would keep the job waiting.
        script = f'{_CLEAN}; {_SBATCH_DEFAULTS_FOR_SRUN}; unset SLURM_LABELIO; exec srun {own} --time-min=1 "$@"'
        return self._login.open(["bash", "-lc", script, "srun", *self._options, *argv])

    def explain(self, complaint: str) -> TrainflowError | None:
        if re.search(r"execve\(\)|this is Python", complaint):
            return None
        cure = "try again when a node is free, or check the cluster's 'slurm'"
        return Caveat(f"srun got no compute node within {_WAIT_SECONDS} s ({last_line(complaint)}); {cure}")
