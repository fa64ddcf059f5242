"""The names and addresses by which a run is known in Airflow, and the link from a task to its run's page."""

from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from airflow.sdk import BaseOperatorLink, conf

PREFIX = "/trainflow"
APPROVE, REJECT = "Approve", "Reject"
REFUSAL = "trainflow_error"
"""The XCom in which `prepare` says why it could not open a run."""


def asset_uri(model: str) -> str:
    return f"trainflow://models/{quote(model)}"


def base_path() -> str:
    return urlsplit(conf.get("api", "base_url", fallback="") or "").path.rstrip("/") + PREFIX


class RunPageLink(BaseOperatorLink):
    name = "Training run"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        # Uses Airflow's ids, which every task knows even before trainflow has given the run an id.
        return f"{base_path()}/dag-runs/{quote(ti_key.dag_id)}?{urlencode({'run_id': ti_key.run_id})}"
