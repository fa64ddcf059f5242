"""Fills the volumes that the other containers start from. It runs as root at every `up`, and never changes a secret.

/secrets/airflow is for Airflow's user and /secrets/root for the daemons, so training code can read neither.
"""

import base64
import json
import os
import secrets
import shutil
import subprocess
import tempfile
from pathlib import Path

SSH_HOSTS = "trainer,slurm"
AIRFLOW_CFG = """\
[core]
fernet_key = {fernet}
simple_auth_manager_passwords_file = {passwords}

[database]
sql_alchemy_conn = postgresql+psycopg2://airflow:{postgres}@postgres/airflow

[api]
secret_key = {api}

[api_auth]
jwt_secret = {jwt}

[celery]
broker_url = redis://:{redis}@redis:6379/0
result_backend = db+postgresql+psycopg2://airflow:{postgres}@postgres/airflow
"""


def write(path: Path, text: str, mode: int = 0o600) -> None:
    """Whole or not at all, since the file may be in use, or be kept for good."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".", delete=False) as draft:
        draft.write(text)
    os.chmod(draft.name, mode)
    os.replace(draft.name, path)


def once(path: Path, text: str) -> str:
    if not path.exists():
        write(path, text)
    return path.read_text()


def key_pair(path: Path) -> str:
    """Makes sure of the private key, and returns the public one."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", f"{folder}/key"], check=True)
        once(path, Path(folder, "key").read_text())
    return subprocess.check_output(["ssh-keygen", "-y", "-f", path], text=True)


def make_secrets(volume: Path) -> None:
    root, airflow = volume / "root", volume / "airflow"
    for folder in (root, airflow):
        folder.mkdir(0o700, exist_ok=True)
    values = {name: once(root / name, secrets.token_hex(32)) for name in ("postgres", "redis", "api", "jwt", "munge")}
    values["fernet"] = once(root / "fernet", base64.urlsafe_b64encode(secrets.token_bytes(32)).decode())
    once(passwords := airflow / "passwords.json", json.dumps({"admin": secrets.token_urlsafe(12)}) + "\n")
    once(airflow / "airflow.cfg", AIRFLOW_CFG.format(passwords=passwords, **values))
    once(root / "redis.conf", f"requirepass {values['redis']}\n")
    once(airflow / "known_hosts", f"{SSH_HOSTS} {key_pair(root / 'ssh_host_key')}")
    write(volume / "authorized_keys", key_pair(airflow / "ssh_key"), 0o644)


def link_clusters(checkout: Path, volume: Path) -> None:
    """Airflow sees the checkout's cluster files, with our `local` in the place of any other.

    Mounting that one file would leave an empty local.yaml in the checkout, and break `trainflow run` there.
    """
    wanted = {path.name: path for path in checkout.iterdir() if path.stem != "local"}
    wanted["local.yaml"] = Path(__file__).with_name("local.yaml")
    for link in volume.iterdir():
        if link.name not in wanted:
            link.unlink()
    for name, target in wanted.items():
        if not (volume / name).is_symlink():
            (volume / name).symlink_to(target)


def main() -> None:
    make_secrets(volume := Path("/secrets"))
    for path in (volume / "airflow", *(volume / "airflow").iterdir()):
        shutil.chown(path, "airflow", "airflow")
    link_clusters(Path("/opt/clusters"), Path("/cluster-files"))
    print("To read the login: docker compose exec api-server cat /secrets/airflow/passwords.json")


if __name__ == "__main__":
    main()
