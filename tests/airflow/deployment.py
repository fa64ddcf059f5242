"""A real Airflow on PostgreSQL: API server, scheduler, DAG processor and triggerer, driven by the REST API."""

import contextlib
import itertools
import json
import os
import signal
import time
from urllib.parse import quote

import httpx
import psutil

from tests.beds import REPOSITORY, eventually, output_of
from tests.servers import free_port, postgres_server
from trainflow.agent import processes
from trainflow.cli import embedded
from trainflow.cli.services import Services, settings

PASSWORDS = {"admin": "admin-password", "guest": "guest-password", "member": "member-password"}


def python_path(release):
    return ":".join(filter(None, (f"{release}/operators:{REPOSITORY}", os.environ.get("PYTHONPATH"))))


@contextlib.contextmanager
def deployed(lab, dags=REPOSITORY / "tests/airflow/dags", release=REPOSITORY, command=embedded.AIRFLOW, **more):
    with postgres_server() as database:
        passwords = lab.write("passwords.json", json.dumps(PASSWORDS))
        env = embedded.environment(lab.configs) | lab.environment() | settings(free_port(), passwords)
        env |= {
            "AIRFLOW_HOME": str(lab.home / "airflow"),
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": database,
            "AIRFLOW__CORE__AUTH_MANAGER": "tests.airflow.extensions.RightsByDag",
            "AIRFLOW__CORE__DAGS_FOLDER": str(dags),
            "AIRFLOW__CORE__PLUGINS_FOLDER": str(REPOSITORY / "plugins"),
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": "admin:admin,guest:viewer,member:user",
            "AIRFLOW__DAG_PROCESSOR__STALE_DAG_THRESHOLD": "15",
            "AIRFLOW__SCHEDULER__PARSING_CLEANUP_INTERVAL": "10",
            "AIRFLOW__TRIGGERER__TRIGGERER_HEALTH_CHECK_THRESHOLD": "15",
            "PYTHONPATH": python_path(release),
            **more,
        }
        output_of(*embedded.AIRFLOW, "db", "migrate", env=env)
        services = Services(env, lab.home / "airflow/logs", command)
        try:
            services.start()
            services.wait_until_healthy()
            yield Airflow(lab, services)
        finally:
            services.stop()


class Airflow:
    def __init__(self, lab, services):
        self.lab = lab
        self.services = services
        self.address = services.env["AIRFLOW__API__BASE_URL"]
        self.http = self.client("admin")

    def client(self, user):
        login = {"username": user, "password": PASSWORDS[user]}
        token = httpx.post(f"{self.address}/auth/token", json=login, timeout=180).json()["access_token"]
        return httpx.Client(base_url=self.address, headers={"Authorization": f"Bearer {token}"}, timeout=180)

    def api(self, method, path, body=None):
        response = self.http.request(method, f"/api/v2/{path}", json=body)
        assert response.is_success, response.text
        return response.json()

    def parse_again(self):
        """Airflow parses a DAG file at once when it has changed. One in this repository is left to its interval."""
        for path in self.lab.folder.glob("dags/*.py"):
            path.touch()

    def await_dag(self, dag_id):
        def exists():
            return self.http.get(f"/api/v2/dags/{dag_id}").is_success

        looks = itertools.count()

        def is_parsed():
            if next(looks) % 20 == 0:  # Airflow misses a change that comes while it parses the file.
                self.parse_again()
            time.sleep(1)
            return exists()

        if not exists():
            eventually(is_parsed, what=f"DAG {dag_id}")

    def trigger(self, dag_id, **conf):
        self.await_dag(dag_id)
        return DagRun(
            self, dag_id, self.api("POST", f"dags/{dag_id}/dagRuns", {"logical_date": None, "conf": conf})["dag_run_id"]
        )

    def dag_runs(self, dag_id):
        return [
            DagRun(self, dag_id, run["dag_run_id"]) for run in self.api("GET", f"dags/{dag_id}/dagRuns")["dag_runs"]
        ]

    @contextlib.contextmanager
    def stopped_for_upgrade(self):
        """Starts again with this checkout's trainflow."""
        self.services.stop()
        yield
        self.services.env = {**self.services.env, "PYTHONPATH": python_path(REPOSITORY)}
        self.services.start()
        self.services.wait_until_healthy()

    def terminate_worker(self, run):
        """SIGTERM to the worker that has a task of this DAG run, as in a rolling deploy. False if there is none."""
        tasks = self.api("GET", f"{run.path}/taskInstances?state=running")["task_instances"]
        ours = processes.descendants(self.services.running["scheduler"].pid)
        workers = [psutil.Process(task["pid"]).ppid() for task in tasks if task["pid"] in ours]
        processes.send(workers, signal.SIGTERM)
        return bool(workers)

    @contextlib.contextmanager
    def triggerer_stalled(self):
        """A second triggerer takes over the triggers of one that is frozen. That one is thawed afterwards."""
        stalled = self.services.running["triggerer"]
        family = [stalled.pid, *processes.descendants(stalled.pid)]
        processes.send(family, signal.SIGSTOP)
        self.services.running["stalled triggerer"] = stalled
        self.services.start("triggerer")
        try:
            yield
        finally:
            processes.send(family, signal.SIGCONT)

    def kill_and_restart(self, service):
        process = self.services.running[service]
        processes.send([process.pid, *processes.in_session(process.pid)], signal.SIGKILL)
        process.wait()
        self.services.start(service)


class DagRun:
    def __init__(self, airflow, dag_id, run_id):
        self.airflow = airflow
        self.dag_id = dag_id
        self.run_id = run_id
        self.path = f"dags/{dag_id}/dagRuns/{quote(run_id)}"

    @property
    def tasks(self):
        return {
            task["task_id"]: task["state"]
            for task in self.airflow.api("GET", f"{self.path}/taskInstances")["task_instances"]
        }

    @property
    def record(self):
        paths = self.airflow.lab.store.glob(f"{self.dag_id.removesuffix('.sweep')}/runs/*/run.json")
        records = (record for record in (json.loads(path.read_text()) for path in paths) if not record.get("parent"))
        return next((record for record in records if record["airflow"].get("run_id") == self.run_id), None)

    @property
    def causes(self):
        return [attempt["cause"] for attempt in self.record["attempts"]]

    def await_task(self, task, *states):
        eventually(lambda: time.sleep(1) or self.tasks[task] in states, 180, f"{task} to be {states}")

    def await_question(self):
        """Airflow takes an answer for a crash if it comes before the scheduler has seen the worker leave."""
        self.await_task("promote", "awaiting_input")
        left = f"TaskInstance Finished: dag_id={self.dag_id}, task_id=promote, run_id={self.run_id}"
        eventually(lambda: left in (self.airflow.services.logs / "scheduler.log").read_text())

    def wait(self):
        def ended():
            time.sleep(1)
            state = self.airflow.api("GET", self.path)["state"]
            return state if state in ("success", "failed") else None

        return eventually(ended, 240, f"{self.dag_id} to end")

    def log(self, task):
        folder = self.airflow.lab.home / f"airflow/logs/dag_id={self.dag_id}/run_id={self.run_id}/task_id={task}"
        return "".join(path.read_text() for path in sorted(folder.glob("*")))

    def clear(self, task):
        request = {
            "dry_run": False,
            "dag_run_id": self.run_id,
            "task_ids": [task],
            "include_downstream": True,
            "only_failed": False,
        }
        self.airflow.api("POST", f"dags/{self.dag_id}/clearTaskInstances", request)

    def mark_failed(self, task=None):
        """A task, or the whole DAG run."""
        if task:
            self.airflow.api("PATCH", f"{self.path}/taskInstances/{task}", {"new_state": "failed"})
        else:
            self.airflow.api("PATCH", self.path, {"state": "failed"})
