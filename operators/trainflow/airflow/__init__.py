"""The DAG factory and the operators. They only adapt trainflow to Airflow; the logic is in `trainflow.runs`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainflow.airflow.factory import build_dags
    from trainflow.airflow.launch import LaunchTrainingOperator
    from trainflow.airflow.operators import CollectCheckpointsOperator, PackageCodeOperator, StageDatasetOperator
    from trainflow.airflow.stages import EvaluateOperator, PreprocessOperator

__all__ = [
    "CollectCheckpointsOperator",
    "EvaluateOperator",
    "LaunchTrainingOperator",
    "PackageCodeOperator",
    "PreprocessOperator",
    "StageDatasetOperator",
    "build_dags",
]
_MODULES = {
    "build_dags": "factory",
    "LaunchTrainingOperator": "launch",
    "PreprocessOperator": "stages",
    "EvaluateOperator": "stages",
}


def __getattr__(name: str) -> Any:
    # Imported on demand, since every Airflow process loads this package for its plugin, and most need nothing else.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'operators')}"), name)
