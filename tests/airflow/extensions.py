"""What a site adds to Airflow: an auth manager with per-DAG rights, and a notifier."""

from pathlib import Path

from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager
from airflow.sdk import BaseNotifier


class RightsByDag(SimpleAuthManager):
    """Of a DAG that is not public, a guest sees nothing, and a member sees the runs but no logs or code."""

    def is_authorized_dag(self, *, method, user, access_entity=None, details=None):
        if details and details.id and not details.id.startswith("public") and user.get_name() != "admin":
            is_secret = access_entity and access_entity.name in ("TASK_LOGS", "CODE")
            return user.get_name() == "member" and method == "GET" and not is_secret
        return super().is_authorized_dag(method=method, user=user, access_entity=access_entity, details=details)


class FileNotifier(BaseNotifier):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def notify(self, context):
        Path(self.path).write_text(context["dag"].dag_id)
