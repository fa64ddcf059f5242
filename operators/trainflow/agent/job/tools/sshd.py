"""SSH between a job's own pods, for programs that log in to their peers, with a key made for that attempt."""

from __future__ import annotations

import os
import shlex
import shutil
import socket
import subprocess
import tempfile
import time

from trainflow.agent import files


def start(key: str, public_key: str, env: dict[str, str], shims: str) -> None:
    """Start sshd, and put an `ssh` and `scp` that know the key into the folder `shims`."""
    search = f"{env.get('PATH', '')}:/usr/sbin:/sbin"
    programs = {name: shutil.which(name, path=search) or "" for name in ("sshd", "ssh", "scp")}
    if not (programs["sshd"] and programs["ssh"]):
        raise files.AgentError("launcher.ssh needs sshd and ssh in the image; install openssh-server and -client")
    folder = tempfile.mkdtemp(prefix="trainflow-ssh-")
    port = 2222
    if os.getuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    contents = {
        "key": key,
        "authorized_keys": f"{public_key}\n",
        "known_hosts": f"peer {public_key}\n",
        # Some programs name port 22 themselves. sshd does without it where it is taken or not allowed.
        "sshd_config": f"Port {port}\nPort 22\nHostKey {folder}/key\nPidFile none\n"
        f"AuthorizedKeysFile {folder}/authorized_keys\n"
        "StrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\nSubsystem sftp internal-sftp\n",
        "ssh_config": f"Port {port}\nIdentityFile {folder}/key\nUserKnownHostsFile {folder}/known_hosts\n"
        "HostKeyAlias peer\nBatchMode yes\n",
    }
    for name, text in contents.items():
        files.write(f"{folder}/{name}", text.encode(), 0o600)
    for name in filter(programs.get, ("ssh", "scp")):
        script = f'#!/bin/sh\nexec {shlex.quote(programs[name])} -F {folder}/ssh_config "$@"\n'
        files.write(f"{shims}/{name}", script.encode(), 0o755)
    with open(f"{folder}/log", "w+") as log:
        daemon = subprocess.Popen([programs["sshd"], "-D", "-e", "-f", f"{folder}/sshd_config"], stderr=log)
        while daemon.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    return
            time.sleep(0.05)
        log.seek(0)
        raise files.AgentError(f"sshd did not start: {log.read().strip()}; it needs a user that the image knows")
