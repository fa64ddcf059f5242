"""Two workers that share no disk. Each task is a process of its own, started as Airflow's container executors do."""

import os
import subprocess
import sys
from pathlib import Path

from airflow.executors.base_executor import BaseExecutor

WORKER_OF = {"prepare": "a", "stage_data": "b", "package_code": "b", "train": "a", "collect": "b", "promote": "a"}
# The worker's disk is mounted over the folder that holds all disks, and over everything of the other services.
_ON_OWN_DISK = 'mount --bind "$0" "$TRAINFLOW_HOME" && cd "$TRAINFLOW_HOME" && exec "$@"'


class TwoWorkers(BaseExecutor):
    def start(self):
        self.processes = {}

    def _process_workloads(self, workloads):
        home = Path(os.environ["TRAINFLOW_HOME"])
        for workload in workloads:
            worker = WORKER_OF[workload.ti.task_id]
            (disk := home / "disks" / worker).mkdir(parents=True, exist_ok=True)
            own = {"TMPDIR": home, "AIRFLOW__DAG_PROCESSOR__DAG_BUNDLE_STORAGE_PATH": home / f"bundles-{worker}"}
            task = ["-m", "airflow.sdk.execution_time.execute_workload", "--json-string", workload.model_dump_json()]
            argv = ["unshare", "--mount", "sh", "-c", _ON_OWN_DISK, disk, sys.executable, *task]
            del self.queued_tasks[workload.key]
            self.running.add(workload.key)
            self.processes[workload.key] = subprocess.Popen(argv, env=os.environ | own)

    def sync(self):
        for key, process in list(self.processes.items()):
            if process.poll() is not None:
                del self.processes[key]
                (self.fail if process.returncode else self.success)(key)

    def end(self):
        for process in self.processes.values():
            process.wait()
