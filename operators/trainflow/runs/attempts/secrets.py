"""An attempt's secrets: the model's secrets, and keys made for that attempt alone."""

import json
import os

from trainflow.agent.protocol.documents import Secrets
from trainflow.errors import TrainflowError, suggest
from trainflow.runs.tracking.variables import mlflow_server
from trainflow.spec.config import Config
from trainflow.spec.keys.inputs import Secret
from trainflow.transport.credentials import Credentials


def resolve_secrets(config: Config, credentials: Credentials) -> dict[str, str]:
    for_mlflow = server.secrets if (server := mlflow_server(config, credentials)) else {}
    try:
        return for_mlflow | {name: _value(secret, credentials) for name, secret in config.model.secrets.items()}
    except TrainflowError as error:
        raise TrainflowError(f"{config.where('secrets')}: {error}") from None


def _value(secret: Secret, credentials: Credentials) -> str:
    if secret.variable:
        return credentials.variable(secret.variable)
    assert secret.connection
    connection = credentials.connection(secret.connection)
    standard = {name: getattr(connection, name) for name in ("host", "port", "login", "password", "schema")}
    fields = {name: value for name, value in {**connection.extra, **standard}.items() if value is not None}
    field = secret.field.removeprefix("extra.")
    if field not in fields:
        raise TrainflowError(f"connection '{connection.id}' has no '{field}'; {suggest(field, fields)}")
    return fields[field] if isinstance(fields[field], str) else json.dumps(fields[field])


def attempt_secrets(config: Config, credentials: Credentials, ssh_key: bool) -> Secrets:
    values = Secrets(token=os.urandom(32).hex(), env=resolve_secrets(config, credentials))
    if ssh_key:
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
        from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

        key = Ed25519PrivateKey.generate()
        values["ssh_key"] = key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()).decode()
        values["ssh_public_key"] = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()
    return values
