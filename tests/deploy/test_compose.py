"""docker-compose.yml, as Compose itself reads it. No engine is needed."""

import functools
import json
import os
import re
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.beds import REPOSITORY, TOOLS, output_of
from tests.servers import program
from trainflow.spec.loading.project import Project

pytestmark = pytest.mark.services

DOCKER = REPOSITORY / "deploy/docker"
AIRFLOW = {"api-server", "scheduler", "dag-processor", "triggerer"}
ONE_OFF = {"init", "migrate"}
DEFAULT = {*AIRFLOW, *ONE_OFF, "postgres", "trainer"}
ADDED = {"slurm": {"slurm", "node1", "node2"}, "celery": {"redis", "worker"}}


@functools.cache
def services_with(*profiles, **variables):
    argv = [program("docker-compose", TOOLS / "services/bin"), "--env-file", os.devnull]
    argv += [f"--profile={name}" for name in profiles]
    env = {"PATH": os.environ["PATH"], **variables}
    return json.loads(output_of(*argv, "config", "--format=json", cwd=REPOSITORY, env=env))["services"]


@pytest.fixture(params=[(), ("slurm",), ("celery",), ("slurm", "celery")], ids=lambda p: "+".join(p) or "default")
def profiles(request):
    return request.param


@pytest.fixture
def services(profiles):
    return services_with(*profiles)


def mounts(service):
    return {volume["target"]: volume for volume in service["volumes"]}


def test_each_profile_adds_its_services(profiles, services):
    assert set(services) == DEFAULT.union(*(ADDED[name] for name in profiles))


def test_only_the_api_server_is_published_and_on_loopback(services):
    ports = [(name, port["host_ip"], port["published"]) for name, s in services.items() for port in s.get("ports", ())]
    assert ports == [("api-server", "127.0.0.1", "8080")]


def test_another_port_stays_on_loopback_and_reaches_the_links():
    server = services_with(AIRFLOW_PORT="9090")["api-server"]
    assert [(port["host_ip"], port["published"]) for port in server["ports"]] == [("127.0.0.1", "9090")]
    assert server["environment"]["AIRFLOW__API__BASE_URL"] == "http://127.0.0.1:9090"


def test_no_container_has_power_over_the_machine(services):
    for name, service in services.items():
        assert not {"privileged", "cap_add", "pid"} & set(service), name
        assert service.get("network_mode") != "host", name
        assert all(volume.get("read_only") for volume in service["volumes"] if volume["type"] == "bind"), name


def test_whatever_keeps_running_has_a_health_check_and_is_waited_for_by_it(services):
    for name, service in services.items():
        assert name in ONE_OFF or service["healthcheck"]["test"][0] in ("CMD", "CMD-SHELL"), name
        for other, wait in service.get("depends_on", {}).items():
            assert wait["condition"] == ("service_completed_successfully" if other in ONE_OFF else "service_healthy")


def test_no_secret_is_fixed(services):
    for name, service in services.items():
        for key, value in (service.get("environment", {}) | service.get("build", {}).get("args", {})).items():
            if re.search("PASSWORD|SECRET|TOKEN|_KEY", key):
                assert key.endswith("_FILE") and value.startswith("/secrets/"), (name, key)
        assert not re.search(r"://[^/@\s]*:[^/@\s]+@", json.dumps(service)), f"{name} has a password in an address"


def test_all_of_airflow_shares_settings_store_and_logs(services):
    scheduler = services["scheduler"]
    env = scheduler["environment"]
    assert mounts(scheduler)[f"{env['TRAINFLOW_HOME']}/store"]["source"] == "store"
    assert env["TRAINFLOW_CONFIGS"] == "/opt/project/configs"
    for name in {*AIRFLOW, "worker"} & set(services):
        assert (services[name]["environment"], mounts(services[name])) == (env, mounts(scheduler)), name


def test_celery_is_chosen_by_a_variable():
    services = services_with("celery", AIRFLOW_EXECUTOR="CeleryExecutor")
    for name in ("scheduler", "worker"):
        assert services[name]["environment"]["AIRFLOW__CORE__EXECUTOR"] == "CeleryExecutor"


def test_every_base_image_can_be_replaced():
    images = {"PYTHON_IMAGE": "my-python", "POSTGRES_IMAGE": "my-postgres", "REDIS_IMAGE": "my-redis"}
    services = services_with("slurm", "celery", **images).values()
    assert {s.get("image") or s["build"]["args"]["PYTHON_IMAGE"] for s in services} == set(images.values())
    bases, stages = zip(*re.findall(r"^FROM (\S+) AS (\S+)", (DOCKER / "Dockerfile").read_text(), re.M), strict=True)
    assert set(bases) - set(stages) == {"${PYTHON_IMAGE}"}


@pytest.mark.parametrize(
    "file", [DOCKER / "local.yaml", REPOSITORY / "configs/clusters/compose.yaml"], ids=["local", "compose"]
)
def test_a_cluster_is_another_container_with_a_known_host_key_and_a_lasting_root(file, tmp_path):
    (tmp_path / "clusters").mkdir()
    (tmp_path / "clusters" / file.name).symlink_to(file)
    cluster = Project(tmp_path).cluster(file.stem).cluster
    services = services_with("slurm")
    address = urlsplit(services["triggerer"]["environment"][f"AIRFLOW_CONN_{cluster.connection.upper()}"])
    assert set(parse_qs(address.query)) == {"key_file", "known_hosts"}
    assert mounts(services[address.hostname])[cluster.root]["type"] == "volume"
