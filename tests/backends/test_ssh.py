"""Logging in over SSH, and hosts with no scheduler, against real sshd."""

import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from tests.beds import eventually, output_of
from tests.lab import processes_of
from tests.runs.test_recovery import assert_no_line_lost, assert_resumed, kill, start, start_counting
from trainflow.agent import processes
from trainflow.errors import TrainflowError, Unreachable
from trainflow.runs.attempts import ending
from trainflow.transport.credentials import Connection
from trainflow.transport.remote import Remote
from trainflow.transport.ssh import SshTransport


@pytest.fixture
def log_in(slurm_bed):
    """Connects with a config that knows the route and the host keys, but no user. Returns who and where we are."""

    def attempt(host="n1", login="trainer", password=None, port=None, python="python3", **extra):
        connection = Connection(
            "c", host, port, login, password, extra={"config_file": str(slurm_bed.state / "ssh_routes"), **extra}
        )
        remote = Remote(SshTransport(lambda: connection), python)
        try:
            return remote.run(
                "sh", "-c", "echo $(id -un)@$(hostname) ${SSH_CONNECTION% *}:${SSH_CONNECTION##* }"
            ).out.split()
        finally:
            remote.close()

    return attempt


def test_a_key_works_from_a_file_from_the_connection_and_from_an_agent(slurm_bed, log_in, tmp_path, monkeypatch):
    key = slurm_bed.state / "id"
    (locked := tmp_path / "locked").write_text(key.read_text())
    locked.chmod(0o600)
    output_of("ssh-keygen", "-qp", "-N", "open sesame", "-f", locked)

    assert log_in(key_file=str(key))[0] == "trainer@n1"
    assert (
        log_in(private_key=locked.read_text().replace("\n", "\r\n"), private_key_passphrase="open sesame")[0]
        == "trainer@n1"
    )
    monkeypatch.setenv("SSH_AUTH_SOCK", socket := f"/tmp/agent-{os.getpid()}")
    with subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            eventually(lambda: os.path.exists(socket))
            output_of("ssh-add", key)
            assert log_in()[0] == "trainer@n1"
        finally:
            agent.terminate()


def test_a_password_a_banner_a_noisy_start_up_file_and_csh_break_nothing(lab, slurm_bed, log_in):
    password = (slurm_bed.state / "password").read_text().strip()
    with pytest.raises(TrainflowError, match="refused the login"):
        log_in(login="awkward", password="wrong")
    connection = Connection(
        "bed", "login", None, "awkward", password, extra={"config_file": str(slurm_bed.state / "ssh_routes")}
    )
    for keys in (slurm_bed.slurm(), slurm_bed.hosts()):
        lab.cluster({**keys, "root": f"{keys['root']} it's!"}, connection)
        assert lab.train(program="import getpass; print(getpass.getuser())").error is None
        assert lab.output(rank=0) == "awkward\n"


def test_a_login_made_by_hand_is_shared_as_for_a_second_factor(slurm_bed, log_in, tmp_path):
    sharing = f"ControlMaster auto\nControlPath /tmp/shared-{os.getpid()}-%C\nControlPersist yes\n"
    (config := tmp_path / "config").write_text(sharing + (slurm_bed.state / "ssh_routes").read_text())
    with pytest.raises(TrainflowError, match="refused the login"):
        log_in(config_file=str(config))

    by_hand = ["ssh", "-F", config, "-i", slurm_bed.state / "id", "trainer@n1"]
    subprocess.run([*by_hand, "true"], check=True, stderr=subprocess.DEVNULL)
    try:
        assert [log_in(config_file=str(config))[0] for _ in range(2)] == ["trainer@n1"] * 2
    finally:
        output_of(*by_hand, "-O", "exit")


def test_ports_and_jump_hosts(slurm_bed, log_in):
    config = str(slurm_bed.ssh_config)
    host_key = (slurm_bed.state / "n1/host_key.pub").read_text()
    assert log_in(config_file=config, port=2022, host_key=host_key)[-1] == "10.77.0.11:2022"
    for jump in ({"proxy_jump": "login"}, {"proxy_command": f"ssh -F {config} -W %h:%p login"}):
        assert log_in(config_file=config, **jump)[:2] == ["trainer@n1", "10.77.0.10"]


def test_the_users_own_ssh_config_is_read(slurm_bed):
    settings = f"Host gpu-box\n HostName n2\n User trainer\n IdentityFile {slurm_bed.state}/id\n"
    settings += f" UserKnownHostsFile {slurm_bed.state}/known_hosts\n"
    (slurm_bed.state / "client/root/.ssh").mkdir(exist_ok=True)
    (slurm_bed.state / "client/root/.ssh/config").write_text(settings)
    program = """from trainflow.transport import credentials, remote, ssh
print(remote.Remote(ssh.SshTransport(credentials.Connection, "gpu-box"), "python3").run("hostname").out)"""
    assert slurm_bed.on("client", sys.executable, "-c", program) == "n2"


def test_an_unknown_or_changed_host_key_is_refused_with_the_cure(slurm_bed, log_in, tmp_path):
    key = {"key_file": str(slurm_bed.state / "id")}
    with pytest.raises(TrainflowError, match=r"host key of n1 is unknown\. Run 'ssh n1' once"):
        log_in(known_hosts=str(tmp_path / "none"), **key)
    with pytest.raises(TrainflowError, match=r"host key of n1 has changed.*ssh-keygen -R n1"):
        log_in(host_key=(slurm_bed.state / "n2/host_key.pub").read_text(), **key)


def test_a_closed_port_is_unreachable_and_a_missing_python_is_an_error(slurm_bed, log_in):
    with pytest.raises(Unreachable, match="cannot reach n1"):
        log_in(port=2023)
    with pytest.raises(TrainflowError, match=r"cannot run 'python9' on n1.*set the cluster's 'python'"):
        log_in(python="python9", key_file=str(slurm_bed.state / "id"))


def test_a_dropped_connection_kills_nothing_and_loses_no_line(lab, slurm_bed, caplog):
    lab.cluster(slurm_bed.hosts(shared=True), slurm_bed.connection)
    run, result = start_counting(lab, caplog, resources={"nodes": 2})

    # The server's end of each login, whatever the client is.
    kill(processes.named("sshd", slurm_bed.processes_of_user("n1")))

    assert_no_line_lost(caplog, result, slurm_bed.path(run.workspace().folder.output), rank=1)


def test_a_second_run_waits_for_the_hosts_and_says_why(lab, slurm_bed, caplog):
    caplog.set_level("INFO", "trainflow")
    lab.cluster(slurm_bed.hosts(), slurm_bed.connection)
    first, stopped = lab.start(command="echo up; sleep 600", resources={"nodes": 2})
    lab.await_output("up", first, 2)
    second, result = lab.start(command="echo second")

    eventually(lambda: f"is waiting: n1 is in use by {first.id}-1" in caplog.text)
    assert lab.output(second) == ""
    ending.cancel(first)
    assert (stopped.result(60).state, result.result(60).state) == ("cancelled", "succeeded")
    assert processes_of(first.id) == []


def test_one_path_with_two_contents_on_two_hosts_is_an_error(lab, slurm_bed):
    lab.cluster(slurm_bed.hosts(), slurm_bed.connection)
    record = lab.train(
        command="echo $RANK >{{ output_dir }}/step-1", checkpoints={"pattern": "step-{step}"}, resources={"nodes": 2}
    )
    assert (record.state, record.checkpoint) == ("failed", None)
    assert "step-1 has different contents on n1 and n2" in record.error


@pytest.mark.parametrize("lost", ["n1", pytest.param("n2", marks=pytest.mark.soak)])
def test_when_a_host_drops_off_its_ranks_stop_and_the_run_moves_to_a_spare(lab, breakable, lost):
    connection = replace(breakable.connection, extra={**breakable.connection.extra, "conn_timeout": 4})
    lab.cluster(breakable.hosts(shared=lost == "n2", hosts=["n1", "n2", "n3"]), connection)
    keys = {"pattern": "step-{step}", "complete_when": "done-{rank}", "collect_every": "1s"}
    run, result = start(lab, 2, recovery={"lease": "6s"}, checkpoints=keys)
    eventually(lambda: run.read().checkpoint)

    with breakable.unplugged(lost):
        if session := run.workspace().backend.machines[lost]._session:
            session.channel.interrupt()  # Sooner than its keep-alive would.
        record = assert_resumed(lab, result, 2, "node_failure")

    assert lost not in record.attempts[1].hosts


@pytest.mark.soak
def test_with_no_spare_a_silent_host_is_waited_for_and_its_shards_are_used(lab, breakable, caplog):
    connection = replace(breakable.connection, extra={**breakable.connection.extra, "conn_timeout": 4})
    lab.cluster(breakable.hosts(), connection)
    run, result = start(lab, 2, recovery={"lease": "6s"})

    with breakable.unplugged("n2"):
        if session := run.workspace().backend.machines["n2"]._session:
            session.channel.interrupt()
        eventually(lambda: "2 hosts are needed" in caplog.text or run.read().attempts[0].cause, 150)
        time.sleep(3)

    assert_resumed(lab, result, 2, "node_failure")
