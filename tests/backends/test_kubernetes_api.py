"""What the Kubernetes transport sends, and how it takes each answer. A local HTTP server stands in for the API."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest
from kubernetes import config

from trainflow.errors import Busy, TrainflowError, Unreachable
from trainflow.transport.kubernetes.api import Api

DROP = 0
"""In place of a status: close the connection with no answer."""


class ApiServerDouble(HTTPServer):
    """Gives the statuses in `answers`, in turn. It is also the credentials, with a new token at each login."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answers, self.requests, self.tokens = [], [], []
        self.scheme, self.logins = "http", 0

    def kubernetes(self, connection_id):
        self.logins += 1
        kubeconfig = {
            "clusters": [{"name": "c", "cluster": {"server": f"{self.scheme}://127.0.0.1:{self.server_port}"}}],
            "users": [{"name": "u", "user": {"token": f"token-{self.logins}"}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        }
        return config.new_client_from_config_dict(kubeconfig, "x"), "ml"

    def api(self, *answers):
        self.answers += answers
        return Api(self, None, None)


class Handler(BaseHTTPRequestHandler):
    timeout = 1

    def do_GET(self):
        address, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, address.path, parse_qsl(address.query), json.loads(body or "null")))
        self.server.tokens.append(self.headers["Authorization"])
        if (status := self.server.answers.pop(0)) != DROP:
            reply = json.dumps({"message": "so it said", "items": [{"a": 1}], "status": {"allowed": True}}).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(reply)))
            self.send_header("Retry-After", "0")
            self.end_headers()
            self.wfile.write(reply)

    do_POST = do_DELETE = do_GET


@pytest.fixture
def server():
    with ApiServerDouble() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_objects_are_sent_as_they_are_with_no_other_request(server):
    api, job = server.api(200, 409, 404, 201), {"kind": "Job", "spec": {"newerThanTheClient": {"cpu": 1, "x": None}}}

    assert api.find("pods", labelSelector="a/b=c") == [{"a": 1}]
    api.create(job)
    api.delete("secrets", "s", gracePeriodSeconds=0)
    assert api.may("get", "", "pods/exec")

    options = {"propagationPolicy": "Background", "gracePeriodSeconds": 0}
    assert server.requests[:3] == [
        ("GET", "/api/v1/namespaces/ml/pods", [("labelSelector", "a/b=c")], None),
        ("POST", "/apis/batch/v1/namespaces/ml/jobs", [("fieldValidation", "Strict")], job),
        ("DELETE", "/api/v1/namespaces/ml/secrets/s", [], options),
    ]
    assert server.requests[3][1] == "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


@pytest.mark.parametrize(("first", "token"), [(401, "Bearer token-2"), (DROP, "Bearer token-1")])
def test_an_expired_token_or_a_closed_connection_gets_a_second_try(server, first, token):
    assert server.api(first, 200).find("jobs")
    assert server.tokens == ["Bearer token-1", token]


@pytest.mark.parametrize(
    ("answers", "kind", "said"),
    [
        ([401, 401], TrainflowError, "so it said; renew the token"),
        ([403], TrainflowError, "so it said; bind trainflow's Role"),
        ([404], TrainflowError, "so it said; check the namespace"),
        ([429] * 3, Busy, "not ready: so it said"),
        ([503], Unreachable, "not ready: so it said"),
        ([DROP, DROP], Unreachable, "cannot reach Kubernetes at http://127.0.0.1"),
    ],
)
def test_a_refusal_is_told_from_an_outage(server, answers, kind, said):
    with pytest.raises(TrainflowError, match=said) as caught:
        server.api(*answers).find("jobs")

    assert (caught.type, len(server.requests)) == (kind, len(answers))


def test_a_failed_tls_handshake_is_an_outage(server):
    server.scheme = "https"
    with pytest.raises(Unreachable, match="cannot reach Kubernetes at https"):
        server.api().find("jobs")


def test_a_command_is_sent_word_for_word_and_a_missing_right_to_run_it_is_a_refusal(server):
    argv = ["sh", "-c", "a+b & c=%20 #é"]
    with pytest.raises(TrainflowError, match="so it said; bind trainflow's Role"):
        server.api(403).execute("pod", "main", argv)

    ((_, path, query, _),) = server.requests
    assert (path, server.tokens) == ("/api/v1/namespaces/ml/pods/pod/exec", ["Bearer token-1"])
    assert [value for name, value in query if name == "command"] == argv


def test_entering_a_pod_through_a_server_that_never_answers_ends_at_a_deadline(monkeypatch):
    monkeypatch.setattr("trainflow.transport.kubernetes.api._HANDSHAKE_SECONDS", 0.5)
    with ApiServerDouble() as silent, pytest.raises(Unreachable, match=r"cannot enter pod p: no answer within 0\.5 s"):
        silent.api().execute("p", "c", ["true"])
