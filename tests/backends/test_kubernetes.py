"""What is particular to Kubernetes, on a real one, under exactly the Role that trainflow ships."""

import json
import os
import re
from pathlib import Path

import pytest
import yaml

from tests.beds import REPOSITORY, eventually
from tests.runs.test_recovery import assert_no_line_lost, assert_resumed, start, start_counting
from trainflow.admin.doctor import examine
from trainflow.backends import close_backends
from trainflow.backends.kubernetes.backend import RIGHTS
from trainflow.errors import TrainflowError
from trainflow.runs.attempts import ending
from trainflow.runs.attempts.plan import plan, rehearsal

SOON = {"start_timeout": "30s"}
TAKES_GPUS = pytest.mark.xdist_group("kubernetes-gpus")
"""The bed has eight, so these tests run one at a time."""


@pytest.fixture
def namespace(lab, kubernetes_bed):
    """A restricted namespace, which must be empty again afterwards."""
    with kubernetes_bed.namespace("restricted") as namespace:
        lab.cluster(namespace.cluster(), namespace.connection)
        yield namespace
        close_backends()
        assert [f"{item['kind']}/{item['metadata']['name']}" for item in namespace.objects("jobs,pods,services")] == []
        assert "trainflow" not in json.dumps([item["metadata"].get("labels") for item in namespace.objects("secrets")])


def pod_of(namespace, run, index):
    return next(
        pod["metadata"]["name"]
        for pod in namespace.objects("pods")
        if pod["spec"].get("hostname") == f"{run.id}-1-{index}"
    )


def test_the_shipped_role_is_what_doctor_asks_for():
    _, role, _ = yaml.safe_load_all((REPOSITORY / "deploy/kubernetes/role.yaml").read_text())
    assert {(rule["apiGroups"][0], rule["resources"][0]): tuple(rule["verbs"]) for rule in role["rules"]} == RIGHTS


def test_options_pass_through_and_the_job_holds_no_secret(lab):
    lab.cluster(
        {"type": "kubernetes", "root": "/r", "image": "mover", "storage": {"nfs": {"server": "s", "path": "/p"}}}
    )
    options = {
        "node_selector": {"zone": 1},
        "tolerations": [{"key": "k", "operator": "Exists"}],
        "image_pull_policy": "Never",
        "image_pull_secrets": "registry",
        "service_account": "trainer",
        "pod_template": {
            "spec": {
                "priorityClassName": "high",
                "containers": [{"securityContext": {"capabilities": {"add": ["IPC_LOCK"]}}}],
            }
        },
    }
    resources = {"nodes": 3, "processes_per_node": 2, "cpus_per_process": 0.25, "memory": "1G", "accelerators": "gpu:2"}
    config = lab.resolve(
        command="true", image="model", resources=resources, kubernetes=options, secrets={"KEY": {"variable": "key"}}
    )

    service, job = yaml.safe_load_all(text := plan(rehearsal(config)).files["job.yaml"])

    pod = job["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert (service["spec"]["clusterIP"], job["spec"]["completionMode"], job["spec"]["completions"]) == (
        "None",
        "Indexed",
        3,
    )
    assert (
        container["resources"]["limits"]
        == container["resources"]["requests"]
        == {"cpu": "0.5", "memory": "1Gi", "nvidia.com/gpu": "2"}
    )
    assert (container["image"], container["imagePullPolicy"], container["securityContext"]) == (
        "model",
        "Never",
        {"capabilities": {"add": ["IPC_LOCK"]}},
    )
    assert (pod["nodeSelector"], pod["tolerations"], pod["imagePullSecrets"]) == (
        {"zone": "1"},
        options["tolerations"],
        [{"name": "registry"}],
    )
    assert (pod["serviceAccountName"], pod["priorityClassName"], "KEY" in text) == ("trainer", "high", False)


@TAKES_GPUS
def test_three_pods_run_as_non_root_under_restricted_with_memory_backed_shm(lab, namespace):
    command = (
        'echo "$(id -u) $(grep " /dev/shm " /proc/mounts | tail -1 | cut -d" " -f3)"; touch {{ output_dir }}/step-1'
    )
    record = lab.train(
        "Ünusual_Name.v2",
        command=command,
        resources={"nodes": 3, "accelerators": "gpu:2"},
        checkpoints={"pattern": "step-{step}"},
    )
    assert (record.error, lab.output().count("1000 tmpfs")) == (None, 3)


@pytest.mark.soak
def test_models_that_run_as_different_users_share_one_cache(lab, kubernetes_bed):
    lab.write("d.txt", "data")
    with kubernetes_bed.namespace() as namespace:
        lab.cluster(namespace.cluster(), namespace.connection)
        for non_root, expected in ((False, "0\ndata\n"), (True, "1000\ndata\n")):
            record = lab.train(
                command="id -u; cat {{ data.d }}", data={"d": "../../d.txt"}, kubernetes={"run_as_non_root": non_root}
            )
            assert (record.error, lab.output(rank=0)) == (None, expected)
        assert record.data["d"].bytes_sent == 0


def error_of(lab, **keys):
    try:
        return lab.train(command="echo trained", **keys).error
    except TrainflowError as error:
        return str(error)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"image": "localhost:1/absent:1"}, "ImagePullBackOff for localhost:1/absent:1; check the image's name"),
        ({"image": "localhost/busybox:1"}, "the image needs Python 3.8 or later"),
        pytest.param(
            {"resources": {"nodes": 3, "accelerators": "gpu:4"}, "recovery": SOON},
            "Unschedulable: .*Insufficient nvidia.com/gpu.*ask for less",
            marks=[TAKES_GPUS, pytest.mark.soak],
        ),
        (
            {
                "kubernetes": {
                    "volumes": [{"name": "v", "configMap": {"name": "absent"}}],
                    "volume_mounts": [{"name": "v", "mountPath": "/v"}],
                },
                "recovery": SOON,
            },
            "FailedMount: .*\"absent\" not found; check the cluster's 'storage'",
        ),
        ({"kubernetes": {"run_as_non_root": False}}, 'violates PodSecurity "restricted'),
        ({"kubernetes": {"pod_template": {"hostNetwrok": True}}}, "unknown field .*hostNetwrok"),
    ],
    ids=["image", "python", "unschedulable", "mount", "security", "typo"],
)
def test_a_pod_that_cannot_start_is_reported_as_what_it_is(lab, namespace, keys, said):
    assert re.search(said, error_of(lab, **keys))
    assert not [log for log in namespace.volume.rglob("*.log") if "trained" in log.read_text()]


@pytest.mark.soak
def test_a_quota_is_reported(lab, namespace):
    namespace.kubectl("create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=1")
    eventually(lambda: namespace.objects("quota")[0]["status"])
    assert re.search(
        "exceeded quota: gpus.*quota raised", error_of(lab, resources={"accelerators": "gpu:2"}, recovery=SOON)
    )


def test_a_missing_right_is_named_by_the_run_and_by_doctor(lab, namespace):
    assert {finding.level for finding in examine(lab.project.cluster("target").cluster, lab.credentials)} == {
        "ok",
        "note",
    }
    namespace.kubectl(
        "patch",
        "role",
        "trainflow",
        "--type=json",
        "-p",
        '[{"op": "replace", "path": "/rules/3/verbs", "value": ["delete"]}]',
    )

    assert re.search('cannot create resource "services".*role.yaml', error_of(lab))
    assert "may not create services" in next(examine(lab.project.cluster("target").cluster, lab.credentials)).text


def test_oomkilled_is_out_of_memory(lab, namespace):
    record = lab.train(command="python3 -c \"x = b'x' * (500 << 20)\"", resources={"memory": "150Mi"})
    assert [attempt.cause for attempt in record.attempts] == ["out_of_memory"]


@pytest.mark.soak
def test_when_one_pod_is_evicted_all_get_time_to_save_and_the_group_restarts_whole(lab, namespace):
    run, result = start(lab, 3, "rm step-1/done-$RANK; trap 'sleep 1; save 1; exit 0' TERM; sleep 600 & wait")
    namespace.evict(pod_of(namespace, run, 1))
    assert_resumed(lab, result, 3, "preempted")


def test_a_suspended_job_is_queued_and_carries_its_queues_label(lab, namespace, caplog):
    caplog.set_level("INFO", "trainflow")
    label = {"kueue.x-k8s.io/queue-name": "team"}
    run, result = lab.start(command="true", kubernetes={"labels": label, "suspend": True})
    eventually(lambda: "is waiting: the Job is suspended" in caplog.text)

    queued = namespace.kubectl("get", "jobs", "-l", "kueue.x-k8s.io/queue-name=team", "-o", "name")
    assert f"job.batch/{run.id}-1" in queued.split()
    namespace.kubectl("patch", "job", f"{run.id}-1", "-p", '{"spec": {"suspend": false}}')
    assert result.result(90).state == "succeeded"


def test_deleting_the_job_cancels_the_run(lab, namespace):
    run, result = lab.start(command="echo up; sleep 600", resources={"nodes": 2})
    lab.await_output("up", run, 2)
    namespace.kubectl("delete", "job", f"{run.id}-1", "--wait=false")
    assert [attempt.cause for attempt in result.result(90).attempts] == ["cancelled"]


@pytest.mark.soak
def test_a_revoked_token_and_a_cut_api_are_outlived_with_no_line_lost(lab, namespace, caplog):
    namespace.kubectl("create", "secret", "generic", "anchor")
    namespace.issue_token("--bound-object-kind=Secret", "--bound-object-name=anchor")
    run, result = start_counting(lab, caplog)
    namespace.issue_token()
    namespace.kubectl("delete", "secret", "anchor")
    with namespace.cut_off():
        eventually(lambda: "the job's state is unknown, so waiting" in caplog.text)
        assert namespace.kubectl("get", "job", f"{run.id}-1", "-o", "jsonpath={.status.active}") == "1"

    assert_no_line_lost(caplog, result, namespace.volume / "runs" / run.id / "output")


@pytest.mark.soak
def test_a_large_dataset_and_checkpoint_pass_through_the_moving_pod_intact(lab, namespace):
    lab.write("big", content := os.urandom(40 << 20))
    keys = {
        "command": "cp {{ data.d }} {{ output_dir }}/step-1",
        "data": {"d": "../../big"},
        "checkpoints": {"pattern": "step-{step}"},
    }
    assert Path(lab.train(**keys).checkpoint.path).read_bytes() == content
    assert ending.cancel(lab.stage(**keys)).data["d"].bytes_sent == 0


@pytest.mark.soak
def test_with_no_connection_it_logs_in_by_kubeconfig_or_from_inside_a_pod(lab, kubernetes_bed):
    with kubernetes_bed.namespace() as namespace:
        lab.write("code/configs/clusters/own.yaml", yaml.safe_dump(namespace.cluster(connection=None)))
        outside = {"KUBECONFIG": str(namespace.kubeconfig), "TRAINFLOW_CONFIGS": str(lab.folder / "code/configs")}
        assert "ok      root: /trainflow is writable" in lab.cli("doctor", "own", **outside).stdout

        keys = namespace.cluster_with_this_machine()
        keys["kubernetes"]["volumes"].append({"name": "source", "hostPath": {"path": str(REPOSITORY / "operators")}})
        keys["kubernetes"]["volume_mounts"].append({"name": "source", "mountPath": str(REPOSITORY / "operators")})
        lab.cluster(keys, namespace.connection)
        # The bed has no kube-proxy, so the API server is named directly.
        env = {"KUBERNETES_SERVICE_HOST": "10.200.0.1", "KUBERNETES_SERVICE_PORT": "6443"}
        env["PYTHONPATH"] = str(REPOSITORY / "operators")
        record = lab.train(
            code="../../code", command="trainflow doctor own", env=env, kubernetes={"service_account": "trainflow"}
        )
        assert (record.error, "ok      root: /trainflow is writable" in lab.output()) == (None, True)
