"""Handles on the running test beds, for tests and benchmarks. `with-beds.sh` starts them."""

import contextlib
import json
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import yaml

from trainflow.agent import files, processes
from trainflow.transport.credentials import Connection

HERE = Path(__file__).parent
REPOSITORY = HERE.parents[1]
BASE = Path(os.environ.get("TRAINFLOW_BEDS", "/var/tmp/trainflow-beds"))
TOOLS = BASE / "tools"
OLDEST_PYTHON = TOOLS / "oldest-python/bin/python"
"""Python 3.8, the oldest that the agent supports. `install.sh` installs it."""
FRAMEWORKS = REPOSITORY / ".tools/frameworks/bin"
WITH_THIS_PYTHON = f'export PATH="{Path(sys.executable).parent}:$PATH" OMP_NUM_THREADS=1'
"""A line of `setup` that gives a node or pod this environment's PyTorch."""
_LOSSY_SBATCH = b"""#!/bin/sh
case $PWD in */runs/lost-reply-*) /usr/bin/sbatch "$@" >lost; echo "Socket timed out on send/recv" >&2; exit 1;; esac
exec /usr/bin/sbatch "$@"
"""


def eventually(condition, seconds=90, what=None):
    """The first true value of `condition`."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, f"gave up waiting for {what or condition}"
        time.sleep(min(0.1 + waited / 10, 1))
    return value


def output_of(*argv, check=True, **options):
    done = subprocess.run([str(word) for word in argv], capture_output=True, text=True, **options)
    assert not (check and done.returncode), f"{argv} failed: {done.stdout}{done.stderr}"
    return done.stdout.strip()


class SlurmBed:
    NODES = ("n1", "n2", "n3")

    def __init__(self, name="slurm"):
        self.state = BASE / name
        self.env = {**os.environ, "BED": name}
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
        """A further bed. Its name must start with "slurm", so that `with-beds.sh` removes it after a crash."""
        # OpenSSH's default key exchange takes a tenth of a second of CPU, and the tests log in thousands of times.
        settings = {"VENV": sys.prefix, "KEY_EXCHANGE": "curve25519-sha256", **settings}
        bed = cls(name)
        output_of(HERE / "slurm/down.sh", env=bed.env)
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

    def slurm(self, **keys):
        """The keys of a cluster file, with a root of its own."""
        return {"type": "slurm", "connection": "bed", "root": f"/srv/shared/{uuid.uuid4().hex[:8]}", **keys}

    def hosts(self, shared=False, **keys):
        root = f"/srv/{'shared' if shared else 'scratch'}/{uuid.uuid4().hex[:8]}"
        return {
            "type": "ssh",
            "connection": "bed",
            "hosts": ["n1", "n2"],
            "root": root,
            "shared_filesystem": shared,
            **keys,
        }

    def lose_replies_to_sbatch(self):
        """From now on, for models named lost-reply. A file `lost` in the attempt's folder shows that it happened."""
        home = self.path("/srv/shared/home/trainer")
        files.write(f"{home}/bin/sbatch", _LOSSY_SBATCH, 0o755)
        files.write(f"{home}/.profile", b"PATH=$HOME/bin:$PATH\n")

    @contextlib.contextmanager
    def unplugged(self, node):
        """Take a node off the bed's network; `client` is Airflow's side."""
        link = ["ip", "-n", f"{(self.state / 'network').read_text().strip()}-switch", "link", "set", f"v{node}"]
        output_of(*link, "down")
        try:
            yield
        finally:
            output_of(*link, "up")


class KubernetesBed:
    def __init__(self):
        self.state = BASE / "kubernetes"

    def is_up(self):
        return (
            os.access(self.state / "admin.conf", os.R_OK)
            and Path("/proc", (self.state / "pid").read_text().strip()).exists()
        )

    def kubectl(self, *argv, **options):
        return output_of(
            TOOLS / "kubernetes/bin/kubectl",
            "--kubeconfig",
            self.state / "admin.conf",
            "--cache-dir",
            self.state / "cache",
            *argv,
            **options,
        )

    def apply(self, *manifests):
        self.kubectl("apply", "-f", "-", input=yaml.safe_dump_all(manifests))

    @contextlib.contextmanager
    def namespace(self, level="privileged"):
        name = f"test-{uuid.uuid4().hex[:8]}"
        with self._relay(self.state / name) as server:
            namespace = Namespace(self, name, level, server)
            try:
                yield namespace
            finally:
                self.kubectl("delete", f"namespace/{name}", f"pv/{name}", "--wait=false")

    @contextlib.contextmanager
    def _relay(self, folder):
        """An address of the API that can be cut without disturbing the tests that run beside this one."""
        folder.mkdir()
        port = folder / "port"
        with subprocess.Popen([HERE / "kubernetes/relay.sh", port]) as relay:
            try:
                yield "https://127.0.0.1:" + eventually(lambda: port.exists() and port.read_text())
            finally:
                relay.kill()


class Namespace:
    """A namespace with a volume claim, and an account that has exactly the Role that trainflow ships."""

    def __init__(self, bed, name, level, server):
        self.bed = bed
        self.name = name
        self.server = server
        self.volume = bed.state / "volumes" / name
        self.volume.mkdir()
        self.volume.chmod(0o777)
        storage = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        bed.apply(
            {
                "apiVersion": "v1",
                "kind": "Namespace",
                "metadata": {"name": name, "labels": {"pod-security.kubernetes.io/enforce": level}},
            },
            {
                "apiVersion": "v1",
                "kind": "PersistentVolume",
                "metadata": {"name": name},
                "spec": {**storage, "capacity": {"storage": "1Gi"}, "hostPath": {"path": str(self.volume)}},
            },
            {
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "metadata": {"name": "work", "namespace": name},
                "spec": {**storage, "volumeName": name, "resources": {"requests": {"storage": "1Gi"}}},
            },
        )
        self.kubectl("apply", "-f", REPOSITORY / "deploy/kubernetes/role.yaml")
        self.kubeconfig = bed.state / f"{name}.conf"
        self.issue_token()
        self.connection = Connection("k8s", extra={"kube_config_path": str(self.kubeconfig)})

    def issue_token(self, *options):
        config = json.loads((self.bed.state / "admin.conf").read_text())
        config["clusters"][0]["cluster"]["server"] = self.server
        config["users"][0]["user"] = {"token": self.kubectl("create", "token", "trainflow", "--duration=4h", *options)}
        self.kubeconfig.write_text(json.dumps(config))

    @contextlib.contextmanager
    def cut_off(self):
        """Drops every connection that is made with this namespace's kubeconfig."""
        (cut := self.bed.state / self.name / "cut").touch()
        try:
            yield
        finally:
            cut.unlink()

    def kubectl(self, *argv, **options):
        return self.bed.kubectl("--namespace", self.name, *argv, **options)

    def objects(self, kinds="jobs,pods,services,secrets"):
        return json.loads(self.kubectl("get", kinds, "-o", "json"))["items"]

    def cluster(self, **keys):
        """The keys of a cluster file whose image has bash and Python alone."""
        storage = {"persistentVolumeClaim": {"claimName": "work"}}
        return {
            "type": "kubernetes",
            "connection": "k8s",
            "namespace": self.name,
            "root": "/trainflow",
            "image": "localhost/python:1",
            "storage": storage,
            **keys,
        }

    def cluster_with_this_machine(self, **keys):
        """One whose pods borrow this machine's /usr and this environment, for MPI and PyTorch."""
        paths = dict.fromkeys(["/usr", "/etc/alternatives", "/etc/openmpi", sys.prefix, sys.base_prefix])
        options = {
            "volumes": [{"name": f"host-{index}", "hostPath": {"path": path}} for index, path in enumerate(paths)],
            "volume_mounts": [
                {"name": f"host-{index}", "mountPath": path, "readOnly": True} for index, path in enumerate(paths)
            ],
        }
        return self.cluster(image="localhost/hostusr:1", kubernetes=options, **{"setup": [WITH_THIS_PYTHON], **keys})

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod, "namespace": self.name}}
        self.bed.kubectl(
            "create",
            "--raw",
            f"/api/v1/namespaces/{self.name}/pods/{pod}/eviction",
            "-f",
            "-",
            input=json.dumps(eviction),
        )
