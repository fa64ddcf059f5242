import pytest

from tests.airflow.deployment import deployed
from tests.lab import Lab


@pytest.fixture(scope="package")
def own_namespace(kubernetes_bed):
    with kubernetes_bed.namespace("restricted") as namespace:
        yield namespace


@pytest.fixture(scope="package")
def airflow(tmp_path_factory, slurm_bed, own_namespace):
    lab = Lab(tmp_path_factory.mktemp("deployment"))
    lab.cluster(slurm_bed.slurm(), slurm_bed.connection, name="slurm")
    lab.cluster(own_namespace.cluster(), own_namespace.connection, name="k8s")
    lab.default_cluster = "local"
    with deployed(lab) as airflow:
        yield airflow
