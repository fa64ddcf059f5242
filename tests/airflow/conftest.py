import sys

import pytest
from playwright.sync_api import sync_playwright

from tests.airflow.deployment import deployed
from tests.beds import REPOSITORY
from tests.lab import Lab
from tests.servers import program

# An idle Airflow polls all the time. This one does so less, and parses its DAG file only when a test asks for that.
FRUGAL = {
    "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
    "AIRFLOW__SCHEDULER__SCHEDULER_IDLE_SLEEP_TIME": "2",
}
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
]


@pytest.fixture
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)
        yield browser
        browser.close()


@pytest.fixture(scope="package")
def own_namespace(kubernetes_bed):
    with kubernetes_bed.namespace("restricted") as namespace:
        yield namespace


@pytest.fixture(scope="package")
def airflow(tmp_path_factory, slurm_bed, own_namespace, s3):
    lab = Lab(tmp_path_factory.mktemp("deployment"))
    lab.cluster(slurm_bed.slurm(), slurm_bed.connection, name="slurm")
    lab.cluster(own_namespace.cluster(), own_namespace.connection, name="k8s")
    lab.credentials.connections["s3"] = s3.connection
    lab.default_cluster = "local"
    dags = lab.write("dags/models.py", (REPOSITORY / "tests/airflow/dags/models.py").read_text()).parent
    with deployed(lab, dags, command=(sys.executable, "-m", "tests.airflow.preloaded"), **FRUGAL) as airflow:
        yield airflow
