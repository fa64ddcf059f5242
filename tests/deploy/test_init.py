"""What the `init` container puts in the volumes, and what a worker says to the wrong executor."""

import configparser
import json
import os
import runpy
import subprocess
from types import SimpleNamespace

import pytest
from cryptography.fernet import Fernet

from tests.beds import REPOSITORY
from tests.servers import program
from trainflow.spec.loading.project import Project

DOCKER = REPOSITORY / "deploy/docker"
init = SimpleNamespace(**runpy.run_path(str(DOCKER / "init.py")))


def secrets_in(volume):
    program("ssh-keygen")
    volume.mkdir(exist_ok=True)
    init.make_secrets(volume)
    return {str(path.relative_to(volume)): path.read_text() for path in volume.rglob("*") if path.is_file()}


def test_two_installations_share_no_secret(tmp_path):
    assert not set(secrets_in(tmp_path / "a").values()) & set(secrets_in(tmp_path / "b").values())


def test_a_second_start_changes_no_secret(tmp_path):
    assert secrets_in(tmp_path) == secrets_in(tmp_path)


def test_other_users_can_read_only_the_public_key(tmp_path):
    secrets_in(tmp_path)
    assert [path.name for path in tmp_path.rglob("*") if path.stat().st_mode & 0o077] == ["authorized_keys"]


def test_airflow_is_given_the_servers_own_passwords(tmp_path):
    made = secrets_in(tmp_path)
    (settings := configparser.ConfigParser()).read_string(made["airflow/airflow.cfg"])
    assert f":{made['root/postgres']}@postgres/" in settings["database"]["sql_alchemy_conn"]
    assert f":{made['root/redis.conf'].split()[1]}@redis:" in settings["celery"]["broker_url"]
    assert len(json.loads(made["airflow/passwords.json"])["admin"]) >= 16
    Fernet(settings["core"]["fernet_key"])


def test_cluster_files_follow_the_checkout_and_local_is_the_trainer(tmp_path):
    checkout, volume = tmp_path / "checkout", tmp_path / "clusters"
    for folder in (checkout, volume):
        folder.mkdir()
    for name in ("local.yml", "old.yaml"):
        (checkout / name).write_text("type: local")
    init.link_clusters(checkout, volume)
    (checkout / "old.yaml").rename(checkout / "new.yaml")
    init.link_clusters(checkout, volume)

    project = Project(tmp_path)
    assert project.cluster_names == ["local", "new"]
    assert project.cluster("local").cluster.hosts == ("trainer",)
    assert sorted(os.listdir(checkout)) == ["local.yml", "new.yaml"]


def test_a_worker_that_would_get_no_tasks_says_how_to_start_it():
    env = {"PATH": os.defpath, "AIRFLOW__CORE__EXECUTOR": "LocalExecutor"}
    done = subprocess.run([DOCKER / "worker.sh"], env=env, capture_output=True, text=True)
    assert done.returncode == 2
    assert "AIRFLOW_EXECUTOR=CeleryExecutor" in done.stderr


@pytest.mark.services
def test_the_scripts_pass_shellcheck():
    subprocess.run([program("shellcheck"), *DOCKER.glob("*.sh")], check=True)
