"""What a site adds to Airflow: an auth manager with per-DAG rights, and a notifier."""

from pathlib import Path

from airflow.api_fastapi.auth.managers.simple.simple_auth_manager import SimpleAuthManager
from airflow.sdk import BaseNotifier


class GuestSeesOnlyPublicDags(SimpleAuthManager):
    def is_authorized_dag(self, *, user, details=None, **request):
        hidden = user.get_name() == "guest" and details and details.id and not details.id.startswith("public")
        return not hidden and super().is_authorized_dag(user=user, details=details, **request)


class FileNotifier(BaseNotifier):
    def __init__(self, path):
        super().__init__()
        self.path = path

    def notify(self, context):
        Path(self.path).write_text(context["dag"].dag_id)
