"""`trainflow get` from Python, for a job that serves a model."""

import os
import sys

from trainflow.admin.fetching import Fetched, Part, fetch, wanted_run
from trainflow.airflow.credentials import AirflowCredentials
from trainflow.cli.options import credentials, stores


def get(
    name: str,
    dest: str | os.PathLike[str] | None = None,
    *,
    part: Part | None = None,
    store: str | os.PathLike[str] | None = None,
    connection: str | None = None,
    force: bool = False,
) -> Fetched:
    """Copy a run's weights into the folder `dest`, verified. Raises `trainflow.errors.TrainflowError`.

    :param name: a run's id, the end of one, or a model's name for its best run.
    :param dest: by default a folder named after the run. Files that are there already are not copied again.
    :param part: `result`, `checkpoint` or `outputs`. By default the result, or the outputs of a run without one.
    :param store: a folder or `s3://bucket/prefix`. By default the stores of the project in TRAINFLOW_CONFIGS.
    :param connection: the Airflow connection for `store`. Without one, S3's keys are found as boto3 finds them.
    :param force: replace files in `dest` that hold something else.
    """
    keys = AirflowCredentials() if "airflow" in sys.modules or (store and not connection) else credentials()
    opened = stores(os.fspath(store) if store else None, connection, keys)
    return fetch(wanted_run(opened, name, keys), dest, part, force)
