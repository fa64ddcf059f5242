"""One YAML file per model becomes an Airflow DAG that trains it. The operators are in `trainflow.airflow`."""

from typing import Any

__version__ = "0.1.0"


def get_provider_info() -> dict[str, Any]:
    """Describe this package to Airflow's provider manager."""
    return {
        "package-name": "airflow-provider-trainflow",
        "name": "trainflow",
        "description": "Distributed training on Slurm, SSH hosts and Kubernetes, from one YAML file per model.",
        "extra-links": ["trainflow.airflow.links.RunPageLink"],
    }
