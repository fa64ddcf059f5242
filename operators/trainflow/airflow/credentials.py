"""Airflow's connections and variables, read through its hooks. Airflow is imported on first use."""

import threading
from dataclasses import replace
from typing import Any

from trainflow.errors import TrainflowError
from trainflow.events import log
from trainflow.transport.credentials import Connection

# The Kubernetes client loads a kubeconfig through a global variable.
_loading_kubeconfig = threading.Lock()


class _HookedConnection(Connection):
    def for_ssh(self, host: str) -> Connection:
        from airflow.providers.ssh.hooks.ssh import SSHHook

        # Passed explicitly, so that neither a default nor another extra of the hook can turn the check off.
        unchecked = self.flag("no_host_key_check") and not self.extra.get("host_key")
        try:
            hook = SSHHook(self.id, remote_host=host, no_host_key_check=unchecked)
        except Exception as error:  # Paramiko refuses some keys and ssh configs that OpenSSH accepts.
            log.debug("the ssh hook cannot read connection '%s' (%s); OpenSSH gets it as it is", self.id, type(error))
            return self
        extra = {
            **self.extra,
            "conn_timeout": hook.conn_timeout,
            "no_host_key_check": hook.no_host_key_check,
            "key_file": self.extra.get("key_file") and hook.key_file,
        }
        # The hook's defaults for the user, port and key file are left out, since they would override the ssh config.
        login, port = self.login and hook.username, self.port and hook.port
        return replace(self, login=login, port=port, password=hook.password, extra=extra)


class AirflowCredentials:
    def connection(self, connection_id: str) -> Connection:
        from airflow.sdk import Connection as AirflowConnection
        from airflow.sdk.exceptions import AirflowNotFoundException

        try:
            found = AirflowConnection.get(connection_id)
        except AirflowNotFoundException:
            variable = f"AIRFLOW_CONN_{connection_id.upper()}"
            cure = f"add it under Admin > Connections, or set {variable} (for SSH: ssh://user@host)"
            raise TrainflowError(f"there is no Airflow connection '{connection_id}'; {cure}") from None
        return _HookedConnection(
            connection_id,
            found.host,
            found.port,
            found.login,
            found.password,
            found.schema,
            found.extra_dejson,
            found.conn_type,
        )

    def variable(self, key: str) -> str:
        from airflow.sdk import Variable

        if (value := Variable.get(key, default=None)) is None:
            cure = f"add it under Admin > Variables, or set AIRFLOW_VAR_{key.upper()}"
            raise TrainflowError(f"there is no Airflow variable '{key}'; {cure}")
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
            cure = "set KUBECONFIG, or the cluster's 'connection'"
            if connection_id:
                cure = f"check connection '{connection_id}'"
            raise TrainflowError(f"cannot load the Kubernetes configuration ({error}); {cure}") from None
