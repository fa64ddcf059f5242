"""A handle on the running Kubernetes bed, and on a namespace in it."""

import contextlib
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path

import yaml

from tests.beds import BASE, FRAMEWORKS, HERE, REPOSITORY, TOOLS, WITH_THIS_PYTHON, eventually, output_of
from trainflow.transport.credentials import Connection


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
        """One whose pods borrow this machine's /usr and Python environments, for MPI and the frameworks."""
        frameworks = [str(FRAMEWORKS.parent)] if FRAMEWORKS.exists() else []
        paths = dict.fromkeys(["/usr", "/etc/alternatives", "/etc/openmpi", sys.prefix, sys.base_prefix, *frameworks])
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
