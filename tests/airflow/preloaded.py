"""Airflow's command line, with what tasks and DAG files import already loaded.

The scheduler forks for each task and the DAG processor for each parse, and those imports were most of their work.
tests/airflow/test_dags.py and the tests marked `soak` start Airflow as it is.
"""

import gc
import sys
from importlib import import_module

from airflow.__main__ import main

_FOR_TASKS = (
    "airflow.providers.cncf.kubernetes.hooks.kubernetes",
    "airflow.providers.ssh.hooks.ssh",
    "kubernetes.dynamic",
    "trainflow.backends.kubernetes.backend",
    "trainflow.backends.local",
    "trainflow.backends.slurm.backend",
)
_MODULES = {"dag-processor": ["trainflow.airflow.factory"], "scheduler": ["trainflow.airflow.factory", *_FOR_TASKS]}

if __name__ == "__main__":
    gc.disable()
    for name in _MODULES.get(sys.argv[1], ()):
        import_module(name)
    gc.freeze()
    gc.enable()
    main()
