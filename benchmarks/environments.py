"""Finding an environment that was built before, on Slurm, beside asking uv whether one is up to date."""

import sys

from benchmarks.measure import compare, laboratory, timed
from tests.beds import output_of
from tests.beds.slurm import SlurmBed
from tests.lab import BIN
from trainflow.backends import close_backends
from trainflow.runs.attempts.environments import ready_environment

PACKAGES = ("numpy", "pandas", "scikit-learn", "scipy")


def main():
    with laboratory() as lab, SlurmBed.temporary("environments") as bed:
        output_of(sys.executable, "-m", "pip", "download", "--dest", bed.path("/srv/shared/wheels"), *PACKAGES)
        requirements = "\n".join(("--no-index", "--find-links /srv/shared/wheels", *PACKAGES))
        lab.write("code/requirements.txt", requirements)
        bed.path("/srv/shared/requirements.txt").write_text(requirements)
        lab.cluster(bed.slurm(build={"setup": f'PATH="$PATH:{BIN}"'}), bed.connection)
        venv = lab.train(code="../../code", environment="requirements.txt", command="true").environment.path

        def ours():
            run = lab.stage()
            close_backends()
            return timed(lambda: ready_environment(run, run.read(), run.workspace().backend.remotes()))

        def uv():
            return timed(lambda: bed.ssh(f"{BIN}/uv pip install --python {venv} -r /srv/shared/requirements.txt"))

        compare("Reusing an environment, from no connection", ours, uv, rounds=7)
