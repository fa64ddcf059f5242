"""What drives a run of the campaign: a process that takes the operators' steps, or a real Airflow.

Each starts the model's file that a lab holds, and reaches the store only through the connection that it is given.
"""

import contextlib
import itertools
import multiprocessing
import sys
import threading
import time

from tests.airflow.deployment import deployed
from tests.beds import REPOSITORY, eventually
from tests.lab import CredentialsDouble
from trainflow.runs.state.run import Run


def _control(lab, reference, connections):
    lab.credentials.connections.update(connections)
    lab.drive(Run.at(reference, lab.credentials))


class OwnProcess:
    def __init__(self, lab, model, connections):
        self.run = lab.stage(model)
        self._arguments = lab, self.run.reference, connections
        self._start()

    @property
    def pids(self):
        return [self._process.pid]

    def kill_and_restart(self):
        self._process.kill()
        self._process.join()
        self._start()

    def wait(self):
        """Whether it reports a success."""
        self._process.join(600)
        return self.run.read().state == "succeeded"

    def _start(self):
        self._process = multiprocessing.get_context("spawn").Process(target=_control, args=self._arguments, daemon=True)
        self._process.start()


class UnderAirflow:
    """All runs share one deployment, so a service that is killed for one is lost to all."""

    _victims = itertools.cycle(("triggerer", "scheduler"))
    _killing = threading.Lock()

    def __init__(self, airflow, lab, model):
        self._airflow, self._dag_run = airflow, airflow.trigger(model)
        self._dag_run.await_task("prepare", "success")
        reference = airflow.api("GET", f"{self._dag_run.path}/taskInstances/prepare/xcomEntries/return_value")
        self.run = Run.at(reference["value"], lab.credentials)

    @property
    def pids(self):
        return [self._airflow.services.running[name].pid for name in ("triggerer", "scheduler")]

    def kill_and_restart(self):
        with self._killing:
            self._airflow.kill_and_restart(next(self._victims))

    def wait(self):
        def state():
            time.sleep(2)
            return self._airflow.api("GET", self._dag_run.path)["state"]

        eventually(lambda: state() in ("success", "failed"), 600, "the DAG run to end")
        return state() == "success"


@contextlib.contextmanager
def airflow_for(lab, connections):
    """Tasks whose worker or triggerer was killed are given up sooner than by default."""
    settings = {
        "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "3600",
        "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": "45",
        "AIRFLOW__SCHEDULER__ORPHANED_TASKS_CHECK_INTERVAL": "20",
        **CredentialsDouble(connections).as_environment(),
    }
    dags = lab.write("dags/models.py", (REPOSITORY / "tests/airflow/dags/models.py").read_text()).parent
    with deployed(lab, dags, command=(sys.executable, "-m", "tests.airflow.preloaded"), **settings) as airflow:
        yield airflow
