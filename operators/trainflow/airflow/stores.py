"""The stores whose runs the API server shows."""

import contextlib

from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from sqlalchemy import func, select

from trainflow.airflow.configs import find_project
from trainflow.spec.config import SWEEP_SUFFIX
from trainflow.spec.keys.results import StoreAddress


def known_stores() -> list[StoreAddress]:
    """Those in the configs folder. The API server has no checkout of a DAG bundle, so other DAGs' runs are asked."""
    project = find_project()
    stores = project.stores()
    prepared = (XComModel.task_id == "prepare", XComModel.key == "return_value")
    newest = select(XComModel.dag_id, func.max(XComModel.dag_run_id).label("run")).where(*prepared)
    runs = newest.group_by(XComModel.dag_id).subquery()
    query = select(XComModel.dag_id, XComModel.value).join(runs, XComModel.dag_run_id == runs.c.run).where(*prepared)
    with create_session() as session:
        for dag_id, reference in session.execute(query):
            model = reference.get("model") if isinstance(reference, dict) else None
            if model and dag_id in (model, f"{model}{SWEEP_SUFFIX}") and not project.has_model(model):
                with contextlib.suppress(ValueError):
                    stores.append(StoreAddress.model_validate(reference.get("store")))
    return list(dict.fromkeys(stores))
