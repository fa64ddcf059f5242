"""Real Airflow connections, read through the ssh provider's hook, against real sshd."""

import json

import pytest

from tests.beds import output_of
from trainflow.airflow.credentials import AirflowCredentials
from trainflow.errors import TrainflowError
from trainflow.transport.remote import Remote
from trainflow.transport.ssh import SshTransport


@pytest.fixture
def log_in(slurm_bed, tmp_path, monkeypatch):
    """Returns `user@host:port`. By default the ssh config knows the route and the host keys, but no user."""
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path / "airflow"))

    def attempt(to=None, conn_type="ssh", host="n1", login="trainer", password=None, port=None, **extra):
        extra.setdefault("config_file", str(slurm_bed.state / "ssh_routes"))
        fields = {"conn_type": conn_type, "host": host, "login": login, "password": password, "port": port}
        monkeypatch.setenv("AIRFLOW_CONN_LAB", json.dumps({**fields, "extra": extra}))
        remote = Remote(SshTransport(lambda: AirflowCredentials().connection("lab"), to), "python3")
        try:
            return remote.run("sh", "-c", "echo $(id -un)@$(hostname):${SSH_CONNECTION##* }").out.strip()
        finally:
            remote.close()

    return attempt


@pytest.fixture
def key_file(slurm_bed):
    return str(slurm_bed.state / "id")


def host_key(bed, host):
    return (bed.state / host / "host_key.pub").read_text()


def test_keys_passwords_and_ports_work(slurm_bed, log_in, key_file):
    password = (slurm_bed.state / "password").read_text().strip()

    assert log_in(key_file=key_file, conn_timeout="5") == "trainer@n1:22"
    assert log_in(private_key=(slurm_bed.state / "id").read_text(), conn_type="generic") == "trainer@n1:22"
    assert log_in(key_file=key_file, port=2022, host_key=host_key(slurm_bed, "n1")) == "trainer@n1:2022"
    assert log_in(login="awkward", password=password) == "awkward@n1:22"
    assert log_in(to="n2", host=None, key_file=key_file) == "trainer@n2:22"


def test_the_hook_reads_the_extras(slurm_bed, log_in, key_file):
    """OpenSSH by itself would refuse a timeout with a fraction."""
    assert log_in(key_file=key_file, conn_timeout=7.5) == "trainer@n1:22"


def test_the_hooks_default_user_and_port_do_not_override_the_ssh_config(slurm_bed, log_in, key_file, tmp_path):
    (config := tmp_path / "config").write_text(f"Port 2022\n{slurm_bed.ssh_config.read_text()}")

    assert log_in(login=None, config_file=str(config), host_key=host_key(slurm_bed, "n1")) == "trainer@n1:2022"


def test_what_only_openssh_accepts_still_works(slurm_bed, log_in, key_file, tmp_path):
    key = (slurm_bed.state / "id").read_text()
    (locked := tmp_path / "locked").write_text(key)
    locked.chmod(0o600)
    output_of("ssh-keygen", "-qp", "-a", "1", "-N", "open sesame", "-f", locked)

    assert log_in(private_key=locked.read_text(), password="open sesame") == "trainer@n1:22"
    assert log_in(private_key=key, key_file=key_file) == "trainer@n1:22"
    assert log_in(key_file=key_file, conn_timeout="1m") == "trainer@n1:22"


@pytest.mark.parametrize("extra", [{}, {"allow_host_key_change": True}, {"ignore_hostkey_verification": True}])
def test_an_unknown_host_key_is_refused(log_in, key_file, tmp_path, extra):
    with pytest.raises(TrainflowError, match="host key of n1 is unknown"):
        log_in(key_file=key_file, known_hosts=str(tmp_path / "none"), **extra)


def test_no_host_key_check_accepts_an_unknown_key_unless_a_host_key_is_given(slurm_bed, log_in, key_file, tmp_path):
    extra = {"key_file": key_file, "known_hosts": str(tmp_path / "none"), "no_host_key_check": "true"}

    assert log_in(**extra) == "trainer@n1:22"
    assert log_in(host_key=host_key(slurm_bed, "n1"), **extra) == "trainer@n1:22"
    with pytest.raises(TrainflowError, match="host key of n1 has changed"):
        log_in(host_key=host_key(slurm_bed, "n2"), **extra)
