"""`trainflow ui`: Airflow's four services on loopback. Airflow's own `standalone` listens on every interface."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import httpx
from filelock import FileLock, Timeout

from trainflow.agent import files, processes
from trainflow.cli import adoption, embedded
from trainflow.errors import ConfigError, TrainflowError

_COMMANDS = {
    "api-server": ["api-server", "--host", "127.0.0.1"],
    "dag-processor": ["dag-processor"],
    "scheduler": ["scheduler", "--skip-serve-logs"],
    "triggerer": ["triggerer", "--skip-serve-logs"],
}
_START_SECONDS = 240
_STOP_SECONDS = 20
_ADOPT_AGAIN_SECONDS = 15


def settings(port: int, passwords: Path) -> dict[str, str]:
    return {
        "AIRFLOW__API__BASE_URL": f"http://127.0.0.1:{port}",
        "AIRFLOW__API__PORT": str(port),
        "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "False",
        "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"http://127.0.0.1:{port}/execution/",
        "AIRFLOW__CORE__PARALLELISM": "4",
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(passwords),
        "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": "admin:admin",
        "AIRFLOW__DAG_PROCESSOR__MIN_FILE_PROCESS_INTERVAL": "10",
    }


class Services:
    def __init__(self, env: Mapping[str, str], logs: Path, airflow: Sequence[str] = embedded.AIRFLOW) -> None:
        self.env = env
        self.airflow = airflow
        self.logs = logs
        self.running: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, *names: str) -> None:
        self.logs.mkdir(parents=True, exist_ok=True)
        for name in names or _COMMANDS:
            argv = [*self.airflow, *_COMMANDS[name]]
            with (self.logs / f"{name}.log").open("ab") as log:
                self.running[name] = subprocess.Popen(
                    argv, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
                )

    def check(self) -> None:
        for name, process in self.running.items():
            if process.poll() is not None:
                raise TrainflowError(f"Airflow's {name} has stopped; see {self.logs / name}.log")

    def wait_until_healthy(self) -> None:
        url = f"{self.env['AIRFLOW__API__BASE_URL']}/api/v2/monitor/health"
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline:
            self.check()
            with contextlib.suppress(httpx.HTTPError, ValueError):
                health = httpx.get(url, trust_env=False).json()
                if all(part.get("status") == "healthy" for part in health.values() if isinstance(part, dict)):
                    return
            time.sleep(0.5)
        raise TrainflowError(f"Airflow did not start within {_START_SECONDS} s; see the logs in {self.logs}")

    def stop(self) -> None:
        """The API server goes last, since tasks report to it as they end."""
        for names in ([name for name in self.running if name != "api-server"], ["api-server"]):
            group = [self.running.pop(name) for name in names if name in self.running]
            for process in group:
                process.terminate()
            deadline = time.monotonic() + _STOP_SECONDS
            for process in group:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(max(0, deadline - time.monotonic()))
                processes.send(processes.in_session(process.pid), signal.SIGKILL)
                process.wait()


def _adopt(configs: Path, services: Services) -> float:
    """Gives the runs of the terminal their DAG runs. Returns how long to wait until the next look."""
    if not (before := [path for path, _ in adoption.free_notes(configs)]):
        return 1
    with (services.logs / "terminal-runs.log").open("ab") as log:
        argv = [sys.executable, "-P", "-m", adoption.__name__, str(configs)]
        subprocess.run(argv, env=services.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    return _ADOPT_AGAIN_SECONDS if any(map(Path.exists, before)) else 1


def serve(configs: Path, port: int) -> None:
    if not (configs / "models").is_dir():
        raise ConfigError(f"{configs} has no models folder; run 'trainflow init', or set TRAINFLOW_CONFIGS")
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise ConfigError(f"cannot listen on port {port}: {reason}; choose another with --port") from None
    embedded.ensure_database(configs)
    passwords = embedded.airflow_home() / "passwords.json"
    files.write(str(passwords), json.dumps({"admin": secrets.token_urlsafe(12)}).encode(), 0o600, replace=False)
    services = Services(embedded.environment(configs) | settings(port, passwords), embedded.airflow_home() / "logs")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    try:
        with FileLock(embedded.airflow_home() / ".ui", timeout=0):
            print("Starting Airflow...", flush=True)
            services.start()
            services.wait_until_healthy()
            password = json.loads(passwords.read_text())["admin"]
            print(f"address   http://127.0.0.1:{port}\nuser      admin\npassword  {password}")
            print("Ctrl-C stops it.", flush=True)
            while True:
                services.check()
                time.sleep(_adopt(configs, services))
    except Timeout:
        raise TrainflowError("'trainflow ui' is already running with this TRAINFLOW_HOME; use that one") from None
    except KeyboardInterrupt:
        print("\nStopping Airflow. Jobs that are training go on, and are found again at the next start.", flush=True)
    finally:
        services.stop()
