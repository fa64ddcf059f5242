"""What a busy or unkind site does to one namespace, for the length of a `with` block. Other namespaces see nothing."""

import base64
import contextlib
import ctypes
import json
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPSConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from tests.beds import eventually

_CLONE_NEWNET = 0x40000000
_PAUSE = {
    "image": "localhost/pause:1",
    "securityContext": {
        "runAsNonRoot": True,
        "runAsUser": 1000,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    },
}


def with_sidecars(namespace):
    """Every new pod gets a container that never ends, in front of its own, as from a service mesh."""
    return changing_pods(namespace, lambda pod: [("/spec/containers/0", {"name": "sidecar", **_PAUSE})])


@contextlib.contextmanager
def without_capacity(namespace):
    """No node can take a new training pod. Those that are waiting get one afterwards."""
    label = f"bed/{namespace.name}"
    namespace.bed.kubectl("label", "nodes", "--all", f"{label}-")
    with changing_pods(namespace, lambda pod: [("/spec/nodeSelector", {label: "open"})] if _trains(pod) else []):
        yield
    namespace.bed.kubectl("label", "nodes", "--all", f"{label}=open")


def refused_by_a_kubelet(namespace, hostname=""):
    """The next training pod, or the one named, is sent to a node that will not admit it."""
    changes = [[("/spec/nodeName", "node1"), ("/spec/containers/0/resources", {"requests": {"cpu": "1000"}})]]

    def additions(pod):
        return changes.pop() if changes and _trains(pod) and hostname in pod["spec"]["hostname"] else []

    return changing_pods(namespace, additions)


@contextlib.contextmanager
def quota_used_up(namespace, kind="pods", room=0):
    """Other people's "pods" or "services" leave `room` for only so many. Those that exist go on."""
    specs = {
        "pods": ("Pod", {"schedulerName": "none", "containers": [{"name": "other", **_PAUSE}]}),
        "services": ("Service", {"clusterIP": "None"}),
    }
    others = [_object("v1", specs[kind][0], f"other-{n}", namespace, spec=specs[kind][1]) for n in range(4)]
    with _applied(namespace, *others):
        hard = {kind: str(len(others) + room)}
        with _applied(namespace, _object("v1", "ResourceQuota", "full", namespace, spec={"hard": hard})):
            eventually(lambda: namespace.objects("quota")[0]["status"].get("used"))
            yield


@contextlib.contextmanager
def throttled(namespace):
    """For up to a minute, the API server answers trainflow's account with 429. Open watches and commands go on."""
    group, name = "flowcontrol.apiserver.k8s.io/v1", namespace.name
    no_seats = {"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}}
    rule = {
        "subjects": [{"kind": "ServiceAccount", "serviceAccount": {"name": "trainflow", "namespace": name}}],
        "resourceRules": [{"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "namespaces": [name]}],
    }
    flow = {"priorityLevelConfiguration": {"name": name}, "matchingPrecedence": 100, "rules": [rule]}
    level = _object(group, "PriorityLevelConfiguration", name, spec={"type": "Limited", "limited": no_seats})
    token = json.loads(namespace.kubeconfig.read_text())["users"][0]["user"]["token"]
    path, login = f"/api/v1/namespaces/{name}/services", {"Authorization": f"Bearer {token}"}
    tls = ssl.create_default_context(cafile=namespace.bed.state / "ca.crt")
    with _applied(namespace, level, _object(group, "FlowSchema", name, spec=flow)), contextlib.ExitStack() as stack:

        def is_refused():
            # A level with no seats still serves one request at a time, so one is sent whose body never comes.
            slow = HTTPSConnection(namespace.server.removeprefix("https://"), context=tls)
            stack.callback(slow.close)
            slow.request("POST", path, headers={**login, "Content-Length": "1"})
            return httpx.get(namespace.server + path, headers=login, verify=tls).status_code == 429

        eventually(is_refused, what="a 429")
        yield


def _trains(pod):
    return "subdomain" in pod["spec"]


def _object(version, kind, name, namespace=None, **fields):
    metadata = {"name": name, "namespace": namespace and namespace.name}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}


@contextlib.contextmanager
def _applied(namespace, *manifests):
    namespace.bed.apply(*manifests)
    try:
        yield
    finally:
        namespace.kubectl("delete", *(f"{each['kind']}/{each['metadata']['name']}" for each in manifests))


@contextlib.contextmanager
def changing_pods(namespace, additions):
    """A real admission webhook, on the control plane's loopback. `additions` gives a pod's new paths and values."""
    state, asked = namespace.bed.state, threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request = review.pop("request")
            patch = [{"op": "add", "path": path, "value": value} for path, value in additions(request["object"])]
            change = {"patchType": "JSONPatch", "patch": base64.b64encode(json.dumps(patch).encode()).decode()}
            body = json.dumps({**review, "response": {"uid": request["uid"], "allowed": True, **change}}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
            asked.set()

        def log_message(self, *_):
            pass

    def listen():
        with open(f"/proc/{(state / 'pid').read_text().strip()}/ns/net") as network:
            assert not ctypes.CDLL(None).setns(network.fileno(), _CLONE_NEWNET)
        return ThreadingHTTPServer(("127.0.0.1", 0), Handler)

    with ThreadPoolExecutor(1) as thread:  # Only that thread enters the bed's network.
        server = thread.submit(listen).result()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(state / "admin.crt", state / "admin.key")
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    authority = base64.b64encode((state / "ca.crt").read_bytes()).decode()
    hook = {
        "name": "pods.bed.test",
        "clientConfig": {"url": f"https://127.0.0.1:{server.server_port}", "caBundle": authority},
        "rules": [{"operations": ["CREATE"], "apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"]}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace.name}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    }
    name = f"{namespace.name}-{server.server_port}"
    setting = _object("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration", name, webhooks=[hook])
    probe = ("run", "probe", "--image=none", "--dry-run=server")
    threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
    with server, contextlib.ExitStack() as stack:
        stack.callback(server.shutdown)
        stack.enter_context(_applied(namespace, setting))
        eventually(lambda: [namespace.kubectl(*probe, check=False)] and asked.is_set(), what="the webhook's first call")
        yield
