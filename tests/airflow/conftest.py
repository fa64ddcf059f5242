import pytest

from tests.airflow.deployment import deployed
from tests.lab import Lab


@pytest.fixture(scope="session")
def airflow(tmp_path_factory, slurm_bed):
    lab = Lab(tmp_path_factory.mktemp("deployment"))
    lab.cluster(slurm_bed.slurm(), slurm_bed.connection, name="slurm")
    lab.default_cluster = "local"
    with deployed(lab) as airflow:
        yield airflow
