"""A throwaway project, and two ways to train in it: through the real command, or by calling the steps directly.

The direct way takes the steps that the operators take, in their order, and saves Airflow's ten-second start.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import textwrap
from concurrent.futures import Future
from pathlib import Path
from threading import Thread

import pytest
import yaml

from tests.beds import eventually
from trainflow.errors import TrainflowError
from trainflow.runs import preflight
from trainflow.runs.attempts.logs import LogReader
from trainflow.runs.attempts.watch import Watcher
from trainflow.runs.children import Driver
from trainflow.runs.request import open_request, resolve_request
from trainflow.runs.steps import collect, evaluate, move, package, preprocess, stage, sweep, train
from trainflow.runs.steps.prepare import open_run, prepare, recording_failure
from trainflow.runs.sweeps import opening
from trainflow.runs.sweeps.trials import Trials
from trainflow.spec.config import RunStamp
from trainflow.spec.loading.project import Project

BIN = Path(sys.executable).parent
NO_OUTSIDE = {"AWS_EC2_METADATA_DISABLED": "true", "DO_NOT_TRACK": "true", "HF_HUB_DISABLE_TELEMETRY": "1"}


class CredentialsDouble:
    """Stands in for Airflow's connections and variables."""

    def __init__(self, connections=()):
        self.connections = dict(connections)
        self.variables = {}

    def connection(self, connection_id):
        if connection_id not in self.connections:
            raise TrainflowError(f"there is no Airflow connection '{connection_id}'")
        return self.connections[connection_id]

    def variable(self, key):
        if key not in self.variables:
            raise TrainflowError(f"there is no Airflow variable '{key}'")
        return self.variables[key]

    def kubernetes(self, connection_id):
        from kubernetes import config

        return config.new_client_from_config(self.connection(connection_id).extra["kube_config_path"]), None

    def as_environment(self):
        """The same, for a real Airflow."""
        env = {f"AIRFLOW_VAR_{key.upper()}": value for key, value in self.variables.items()}
        for name, connection in self.connections.items():
            fields = {key: value for key, value in vars(connection).items() if value and key != "id"}
            env[f"AIRFLOW_CONN_{name.upper()}"] = json.dumps({"conn_type": "generic", **fields})
        return env


class Lab:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.configs = self.folder / "configs"
        self.home = self.folder / "home"
        self.store = self.home / "store"
        self.credentials = CredentialsDouble()
        self.default_cluster = "local"
        (self.configs / "models").mkdir(parents=True)

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    def cluster(self, keys, connection=None, name="target"):
        """Write a cluster file, on which later models then run."""
        self.write(f"configs/clusters/{name}.yaml", yaml.safe_dump(keys))
        if connection:
            self.credentials.connections[connection.id] = connection
        self.default_cluster = name
        return keys

    def model(self, name="model", program=None, **keys):
        """Write a model file. `program` is the text of a train.py for it to run."""
        if program:
            self.write(f"code/{name}/train.py", program)
            keys = {"code": f"../../code/{name}", "command": "python3 train.py", **keys}
        self.write(
            f"configs/models/{name}.yaml", yaml.safe_dump({"cluster": self.default_cluster, **keys}, sort_keys=False)
        )
        return name

    @property
    def project(self):
        return Project(self.configs)

    def resolve(self, name="model", given=None, **keys):
        if keys:
            self.model(name, **keys)
        return self.project.model(name).resolve(given or {})

    def stage(self, name="model", given=None, **keys):
        """A run that is ready to train."""
        if keys:
            self.model(name, **keys)
        request = resolve_request(self.project, name, given or {}, RunStamp.new(name), self.credentials)
        preflight.check(request.config, request.has_stored_code)
        return self._staged(open_request(request, self.credentials, {}))

    def _staged(self, run):
        run.store_of = self.project.store_of
        with recording_failure(run):
            prepare(run, self.project.store_of)
            for step in (stage.stage_data, package.package_code):
                with move.or_elsewhere(run):
                    step(run)
        return run

    def drive(self, run, generation=0):
        """Preprocess, train, evaluate and collect. Returns the record, whether or not the run succeeded."""
        with contextlib.suppress(TrainflowError):
            for task in run.config.steps:
                self.run_stage(run, task, generation)
            self.drive_training(run, generation)
            for task in run.config.evaluations:
                self.run_stage(run, task, generation)
        return collect.collect(run)

    def drive_training(self, run, generation=0):
        train.take_over(run, generation, (driver := Driver.new(generation)).owner)
        while watch := move.advance_training(run, driver):
            Watcher(watch, self.credentials).wait()

    def run_stage(self, run, task, generation=0):
        step, driver = preprocess if task in run.config.steps else evaluate, Driver.new(generation)
        step.begin(run, task, driver)
        advance = preprocess.advance if step is preprocess else move.advance_evaluation
        with move.or_elsewhere(run):
            while watch := advance(run, task, driver):
                Watcher(watch, self.credentials).wait()

    def stage_sweep(self, name="model", given=None, **keys):
        if keys:
            self.model(name, **keys)
        file = self.project.model(name)
        preflight.check(config := opening.resolve_sweep(file, given or {}, RunStamp.new(name)))
        opening.open_sweep(run := open_run(config, self.credentials, {}), file, given or {})
        self.run = self._staged(run)
        return run

    def drive_sweep(self, run, generation=0):
        with contextlib.suppress(TrainflowError):
            for task in run.config.steps:
                self.run_stage(run, task, generation)
            sweep.begin(run, driver := Driver.new(generation))
            sweep.advance(Trials(run, driver), stay=True)
        return collect.collect(run)

    def sweep(self, name="model", given=None, **keys):
        return self.drive_sweep(self.stage_sweep(name, given, **keys))

    def stage_records(self):
        """Of every preprocessing step and evaluation that has been opened."""
        return [json.loads(path.read_text()) for path in sorted(self.store.glob("*/stages/*/run.json"))]

    def train(self, name="model", given=None, **keys):
        self.run = self.stage(name, given, **keys)
        return self.drive(self.run)

    def again(self, verb, earlier, **given):
        """`verb` is resume or rerun."""
        return self.train(earlier.model, {**given, f"--{verb}": earlier.run_id})

    def start(self, name="model", given=None, **keys):
        """Train in the background. Returns the run, and a future of its record."""
        run = self.run = self.stage(name, given, **keys)
        return run, in_background(lambda: self.drive(run))

    def output(self, run=None, rank=None):
        """All that a run has printed so far."""
        run, chunks = run or self.run, []
        record, reader = run.read(), LogReader(run, rank, chunks.append)
        for attempt in record.attempts:
            reader.copy_new(attempt, record.collected)
        return b"".join(chunks).decode()

    def await_output(self, text, run=None, count=1):
        eventually(lambda: self.output(run).count(text) >= count, 150, f"{text!r} in the output")

    def environment(self):
        env = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")}
        own = {"TRAINFLOW_HOME": str(self.home), "TRAINFLOW_CONFIGS": str(self.configs)}
        return env | own | NO_OUTSIDE | self.credentials.as_environment()

    def cli(self, *argv, status=0, **env):
        done = subprocess.run(
            [BIN / "trainflow", *map(str, argv)],
            env=self.environment() | env,
            cwd=self.folder,
            capture_output=True,
            text=True,
        )
        assert done.returncode == status, f"{done.stdout}\n{done.stderr}"
        assert "Traceback" not in done.stderr or "| Traceback" in done.stderr or "] Traceback" in done.stderr
        return done


def in_background(work):
    """A future of `work`'s result. Its thread does not keep a failed test session from ending."""
    result = Future()

    def run():
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    Thread(target=run, daemon=True).start()
    return result


def processes_of(run_id):
    """The ids of all processes on this machine, in any namespace, that belong to a run."""

    def read(pid, name):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
        return b""

    variable = f"TRAINFLOW_RUN_ID={run_id}\0".encode()
    agent = re.compile(rf"/{run_id}/attempts/\d+/agent.pyz".encode())
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return [pid for pid in pids if variable in read(pid, "environ") or agent.search(read(pid, "cmdline"))]


def variables_of(pid):
    with contextlib.suppress(OSError):
        pairs = Path(f"/proc/{pid}/environ").read_text(errors="replace").split("\0")
        return dict(pair.split("=", 1) for pair in pairs if "=" in pair)
    return {}


def rank_processes(run_id, rank):
    return [pid for pid in processes_of(run_id) if variables_of(pid).get("RANK") == str(rank)]


def agent_processes(run_id, node):
    """A node's keeper and agent, found as the ancestors of its ranks."""
    members = processes_of(run_id)

    def parent(pid):
        with contextlib.suppress(OSError):
            return int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
        return 0

    ranks = {pid for pid in members if variables_of(pid).get("TRAINFLOW_NODE_RANK") == str(node)}
    agents = {parent(pid) for pid in ranks} & set(members) - ranks
    return [*({parent(pid) for pid in agents} & set(members)), *agents]


def targets_in_ci(*names, cached=False):
    """For a slow test with the `target` fixture: CI runs it on these back ends, and `make faults` on the others."""
    everywhere = ("local", "ssh", "slurm", "kubernetes", *(("cached-slurm", "cached-ssh") if cached else ()))
    targets = [pytest.param(name, marks=() if name in names else pytest.mark.soak) for name in everywhere]
    return pytest.mark.parametrize("target", targets, indirect=True)
