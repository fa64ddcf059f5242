"""A handle on a running Slurm bed, whose nodes also serve as SSH hosts."""

import contextlib
import os
import sys
import uuid
from pathlib import Path

from tests.beds import BASE, HERE, output_of
from trainflow.agent import files, processes
from trainflow.transport.credentials import Connection

_LOSSY_SBATCH = b"""#!/bin/sh
case $PWD in */runs/lost-reply-*) /usr/bin/sbatch "$@" >lost; echo "Socket timed out on send/recv" >&2; exit 1;; esac
exec /usr/bin/sbatch "$@"
"""


class SlurmBed:
    NODES = ("n1", "n2", "n3")

    def __init__(self, name="slurm"):
        self.state = BASE / name
        self.env = {**os.environ, "BED": name}
        self.shared, self.shared_keys = "/srv/shared", {}
        self.ssh_config = self.state / "ssh_config"
        self.connection = Connection("bed", "login", extra={"config_file": str(self.ssh_config)})

    def is_up(self):
        return (
            os.access(self.ssh_config, os.R_OK)
            and Path("/proc", (self.state / "login/pid").read_text().strip()).exists()
        )

    @classmethod
    @contextlib.contextmanager
    def temporary(cls, name, **settings):
        """A further bed. Its name starts with "slurm", so that `with-beds.sh` removes it after a crash."""
        # OpenSSH's default key exchange takes a tenth of a second of CPU, and the tests log in thousands of times.
        settings = {"VENV": sys.prefix, "KEY_EXCHANGE": "curve25519-sha256", **settings}
        bed = cls(f"slurm-{os.getpid()}-{name}")
        try:
            output_of(HERE / "slurm/up.sh", env={**bed.env, **settings})
            yield bed
        finally:
            output_of(HERE / "slurm/down.sh", env=bed.env)

    def on(self, node, *argv, check=True):
        """Run a command as root inside a node."""
        return output_of(HERE / "slurm/on.sh", node, *argv, env=self.env, check=check)

    def ssh(self, command, node="login", **options):
        """Run a shell command as the user who trains."""
        return output_of("ssh", "-F", self.ssh_config, node, command, **options)

    def processes_of_user(self, node):
        """The ids, as this machine sees them, of the processes that the user who trains has on a node."""
        inside = processes.descendants(int((self.state / node / "pid").read_text()))
        owner = self.path("/srv/shared/home/trainer").stat().st_uid
        return [pid for pid in map(int, output_of("ps", "-u", owner, "-o", "pid=").split()) if pid in inside]

    def path(self, inside, node="login"):
        """Where a node's file under /srv lies on this machine."""
        area, _, rest = inside.removeprefix("/srv/").partition("/")
        return self.state / ("shared" if area == "shared" else f"{node}/scratch") / rest

    def open_account(self):
        """For the user who trains, on a bed with accounting."""
        self.on("login", "sacctmgr", "-i", "add", "account", "team")
        self.on("login", "sacctmgr", "-i", "add", "user", "trainer", "account=team")

    def limit_submitted_jobs(self, count):
        """-1 lifts the limit."""
        self.on("login", "sacctmgr", "-i", "modify", "qos", "normal", "set", f"MaxSubmitJobsPerUser={count}")

    def mount_network_file_system(self, seconds):
        """From now on, shared roots are on it. Its clients cache for `seconds`, and their locks are their own."""
        output_of(HERE / "network_fs.sh", seconds, env=self.env)
        self.shared = "/srv/net"
        # A FUSE mount does not show its setting, and trainflow then allows for NFS's 60 s.
        self.shared_keys = {} if seconds == 60 else {"cache_timeout": f"{seconds}s"}

    @contextlib.contextmanager
    def file_system_paused(self):
        self.on("login", "sh", "-c", "kill -STOP $(cat /srv/scratch/moosefs/pid)")
        try:
            yield
        finally:
            self.on("login", "sh", "-c", "kill -CONT $(cat /srv/scratch/moosefs/pid)")

    def slurm(self, **keys):
        """The keys of a cluster file, with a root of its own."""
        root = f"{self.shared}/{uuid.uuid4().hex[:8]}"
        return {"type": "slurm", "connection": "bed", "root": root, **self.shared_keys, **keys}

    def hosts(self, shared=False, **keys):
        root = f"{self.shared if shared else '/srv/scratch'}/{uuid.uuid4().hex[:8]}"
        return {
            "type": "ssh",
            "connection": "bed",
            "hosts": ["n1", "n2"],
            "root": root,
            "shared_filesystem": shared,
            **(self.shared_keys if shared else {}),
            **keys,
        }

    def lose_replies_to_sbatch(self):
        """From now on, for models named lost-reply. A file `lost` in the attempt's folder shows that it happened."""
        home = self.path("/srv/shared/home/trainer")
        files.write(f"{home}/bin/sbatch", _LOSSY_SBATCH, 0o755)
        files.write(f"{home}/.profile", b"PATH=$HOME/bin:$PATH\n")

    def network_of(self, node):
        return f"/run/netns/{(self.state / 'network').read_text().strip()}-{node}"

    @contextlib.contextmanager
    def unplugged(self, node):
        """Take a node off the bed's network; `client` is Airflow's side."""
        link = ["ip", "-n", f"{(self.state / 'network').read_text().strip()}-switch", "link", "set", f"v{node}"]
        output_of(*link, "down")
        try:
            yield
        finally:
            output_of(*link, "up")
