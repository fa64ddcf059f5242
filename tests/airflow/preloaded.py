"""Airflow's command line, with a scheduler that has Kubernetes's client loaded for the tasks that it forks.

trainflow does not preload that, since it is large and most deployments never use it.
tests/airflow/test_dags.py and the tests marked `soak` start Airflow as it is.
"""

import gc
import sys
from importlib import import_module

from airflow.__main__ import main

_FOR_TASKS = (
    "airflow.providers.cncf.kubernetes.hooks.kubernetes",
    "kubernetes.dynamic",
    "trainflow.backends.kubernetes.backend",
)

if __name__ == "__main__":
    gc.disable()
    for name in _FOR_TASKS if sys.argv[1] == "scheduler" else ():
        import_module(name)
    gc.freeze()
    gc.enable()
    main()
