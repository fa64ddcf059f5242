"""What a training program is told of its trackers, in the variables that their clients read."""

from trainflow.agent.protocol.launch import Tracker
from trainflow.errors import TrainflowError
from trainflow.runs.state.record import Record
from trainflow.runs.tracking.mlflow_api import Server
from trainflow.spec.config import Config
from trainflow.transport.credentials import Credentials

_MLFLOW = Tracker(
    name="MLflow",
    variable="MLFLOW_TRACKING_URI",
    default_address="",
    dropped=("MLFLOW_TRACKING_URI", "MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"),
    fallback={},
    consequence="the program logs on the node",
    error=r"MlflowException: API request to .* (failed with (timeout )?exception|error code 5)",
)
_WANDB = Tracker(
    name="W&B",
    variable="WANDB_BASE_URL",
    default_address="https://api.wandb.ai",
    dropped=(),
    fallback={"WANDB_MODE": "offline"},
    consequence="it runs offline",
    error=r"wandb.*CommError: .*timed out",
)


def mlflow_server(config: Config, credentials: Credentials) -> Server | None:
    try:
        return Server.of(keys, credentials) if (keys := config.model.tracking.mlflow) else None
    except TrainflowError as error:
        raise TrainflowError(f"{config.where('tracking')}: {error}") from None


def variables(config: Config, record: Record, credentials: Credentials) -> dict[str, str]:
    """Without an MLflow run, the program is not told of the server either, or it would start a run of its own."""
    found = {}
    if record.mlflow and (server := mlflow_server(config, credentials)):
        found = {
            "MLFLOW_TRACKING_URI": server.url,
            "MLFLOW_TRACKING_USERNAME": server.login,
            "MLFLOW_RUN_ID": record.mlflow.run_id,
            "MLFLOW_EXPERIMENT_ID": record.mlflow.experiment_id,
            # Logging then neither waits for the server nor raises, even for a param that a resumed program changes.
            "MLFLOW_ENABLE_ASYNC_LOGGING": "true",
        }
    if wandb := config.model.tracking.wandb:
        found |= {
            "WANDB_PROJECT": wandb.project or config.name,
            "WANDB_ENTITY": wandb.entity,
            "WANDB_RUN_ID": record.run_id,
            "WANDB_RESUME": "allow",
            "WANDB_RUN_GROUP": record.parent,
        }
    return {name: value for name, value in found.items() if value}


def trackers(config: Config) -> list[Tracker]:
    """For each node to look at before each attempt."""
    tracking, is_chosen = config.model.tracking, "WANDB_MODE" in config.model.env
    return [_MLFLOW] * bool(tracking.mlflow) + [_WANDB] * bool(tracking.wandb and not is_chosen)
