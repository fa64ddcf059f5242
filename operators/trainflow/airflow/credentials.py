"""Airflow's connections and variables, as the lower floors want them. Airflow is imported on first use."""

import threading
from typing import Any

from trainflow.errors import TrainflowError
from trainflow.transport.credentials import Connection

# The Kubernetes client loads a kubeconfig through a global.
_loading_kubeconfig = threading.Lock()


class AirflowCredentials:
    def connection(self, connection_id: str) -> Connection:
        from airflow.sdk import Connection as AirflowConnection
        from airflow.sdk.exceptions import AirflowNotFoundException

        try:
            found = AirflowConnection.get(connection_id)
        except AirflowNotFoundException:
            raise TrainflowError(
                f"there is no Airflow connection '{connection_id}'; add it under Admin > Connections, "
                f"or set AIRFLOW_CONN_{connection_id.upper()} (for SSH: ssh://user@host)"
            ) from None
        return Connection(
            connection_id, found.host, found.port, found.login, found.password, found.schema, found.extra_dejson
        )

    def variable(self, key: str) -> str:
        from airflow.sdk import Variable

        if (value := Variable.get(key, default=None)) is None:
            raise TrainflowError(
                f"there is no Airflow variable '{key}'; add it under Admin > Variables, "
                f"or set AIRFLOW_VAR_{key.upper()}"
            )
        return str(value)

    def kubernetes(self, connection_id: str | None) -> tuple[Any, str | None]:
        from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook
        from airflow.sdk.exceptions import AirflowException
        from kubernetes.config import ConfigException

        if connection_id:
            self.connection(connection_id)
        hook = KubernetesHook(conn_id=connection_id, kubernetes_conn_id=None)
        try:
            with _loading_kubeconfig:
                return hook.get_conn(), hook.get_namespace()
        except (ConfigException, AirflowException, OSError) as error:
            cure = (
                f"check connection '{connection_id}'"
                if connection_id
                else "set KUBECONFIG, or the cluster's 'connection'"
            )
            raise TrainflowError(f"cannot load the Kubernetes configuration ({error}); {cure}") from None
