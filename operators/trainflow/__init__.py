"""One YAML file per model becomes an Airflow DAG that trains it. The operators are in `trainflow.airflow`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainflow.serving import get

__all__ = ["get", "get_provider_info"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Imported on demand, since every Airflow process and every command loads this package.
    if name != "get":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.serving").get


def get_provider_info() -> dict[str, Any]:
    """Describe this package to Airflow's provider manager."""
    return {
        "package-name": "airflow-provider-trainflow",
        "name": "trainflow",
        "description": "Distributed training on Slurm, SSH hosts and Kubernetes, from one YAML file per model.",
        "extra-links": ["trainflow.airflow.links.RunPageLink"],
    }
