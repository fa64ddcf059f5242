import signal
import subprocess
import time

from tests.beds import eventually
from trainflow.agent import processes


def test_a_shell_runs_its_trap_though_its_child_has_the_lower_id(tmp_path, monkeypatch):
    script = "trap 'touch saved; exit' TERM; sleep 60; true"
    shell = subprocess.Popen(["bash", "-ec", script], cwd=tmp_path, start_new_session=True)
    eventually(lambda: processes.named("sleep", processes.in_session(shell.pid)))
    wrapped_around = sorted(processes._pids(), key=lambda pid: pid == shell.pid)
    monkeypatch.setattr(processes, "_pids", lambda: iter(wrapped_around))

    for pid in processes.in_session(shell.pid):
        processes.send([pid], signal.SIGTERM)
        time.sleep(0.2)  # As on a busy node.
    shell.wait()

    assert (tmp_path / "saved").exists()
