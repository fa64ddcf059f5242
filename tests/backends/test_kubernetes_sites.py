"""Kubernetes as sites run it: sidecars, quotas, throttling, full nodes and many jobs at once."""

import contextlib
import json
import os
import stat
import time

import pytest

from tests.backends.test_kubernetes import SOON, error_of, namespace, pod_of  # noqa: F401
from tests.beds import eventually
from tests.beds.kubernetes import faults
from tests.lab import in_background
from tests.runs.test_recovery import assert_resumed, start
from trainflow.backends import close_backends, open_backend, series
from trainflow.backends.base import Caveat, Job
from trainflow.backends.kubernetes import manifests
from trainflow.runs.attempts import ending
from trainflow.runs.attempts.watch import Watcher
from trainflow.runs.steps import train
from trainflow.transport.kubernetes.api import Api

# ruff: noqa: F811


def backend_of(lab, start_timeout=600):
    return open_backend(lab.project.cluster("target").cluster, lab.credentials, start_timeout)


def sockets():
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found.add(os.readlink(f"/proc/self/fd/{name}"))
    return {name for name in found if name.startswith("socket:")}


@pytest.fixture
def said(caplog):
    """Waits for some words in the log."""
    caplog.set_level("INFO", "trainflow")
    return lambda words: eventually(lambda: words in caplog.text, 150, repr(words))


@pytest.mark.soak
def test_a_moving_pod_that_is_placed_late_and_cannot_start_is_still_given_a_cure(lab, namespace, said):
    absent = {
        "volumes": [{"name": "v", "configMap": {"name": "absent"}}],
        "volume_mounts": [{"name": "v", "mountPath": "/v"}],
    }
    with faults.quota_used_up(namespace):
        error = in_background(lambda: error_of(lab, kubernetes=absent, recovery=SOON))
        said("waiting for the pod that moves files")

    assert "check the cluster's 'storage'" in error.result(150)


@pytest.mark.soak
def test_a_sidecar_keeps_neither_a_failed_job_nor_a_finished_one_alive(lab, namespace):
    with faults.with_sidecars(namespace):
        run, result = start(lab, 2, "until [ -e fail ]; do sleep .2; done; exit 3")
        assert {pod["spec"]["containers"][0]["name"] for pod in namespace.objects("pods")} == {"sidecar"}
        (namespace.volume / "runs" / run.id / "output/fail").touch()
        assert_resumed(lab, result, 2, "program_error")
    eventually(lambda: not [pod for pod in namespace.objects("pods") if run.id in pod["metadata"]["name"]])


@pytest.mark.soak
def test_pods_with_sidecars_end_by_themselves_while_airflow_is_down(lab, namespace):
    with faults.with_sidecars(namespace):
        run = lab.stage(command="true", resources={"nodes": 2})
        train.advance(run, train.take_over(run, 0))
        run.workspace().backend.remotes()[0].close()
        eventually(lambda: len(namespace.objects("pods")) == 3)
        eventually(
            lambda: {pod["status"]["phase"] for pod in namespace.objects("pods")} <= {"Failed", "Succeeded"}, 300
        )
    assert [attempt.cause for attempt in lab.drive(run).attempts] == ["completed"]


def test_the_tasks_of_a_run_share_one_moving_pod_with_the_clusters_labels(lab, namespace, monkeypatch):
    options = {"labels": {"team": "ml"}, "annotations": {"a": "b"}, "tolerations": [{"key": "k", "operator": "Exists"}]}
    lab.cluster(namespace.cluster(kubernetes=options), namespace.connection)
    cluster, hosts = lab.resolve(command="true").cluster, set()
    monkeypatch.setattr(series, "key", "a DAG run")
    for continues in (True, False):
        monkeypatch.setattr(series, "continues", continues)
        hosts.add(open_backend(cluster, lab.credentials).remotes()[0].run("cat", "/etc/hostname").out.strip())
        job, pod = namespace.objects("jobs,pods")
        close_backends()

    assert hosts == {pod["metadata"]["name"]}
    assert [(each["metadata"]["labels"]["team"], each["metadata"]["annotations"]["a"]) for each in (job, pod)] == [
        ("ml", "b")
    ] * 2
    assert options["tolerations"][0] in pod["spec"]["tolerations"]


def test_the_second_remote_sees_the_same_root_from_another_node(lab, namespace):
    backend = backend_of(lab)
    backend.remotes()[0].write("/trainflow/probe", "")
    with backend.second_remote() as second:
        assert second.exists("/trainflow/probe")
        assert {pod["spec"]["nodeName"] for pod in namespace.objects("pods")} == {"node1", "node2"}
    assert len(namespace.objects("pods")) == 1


def test_a_command_that_fails_in_a_pod_is_explained_in_words(lab, namespace):
    channel = backend_of(lab).remotes()[0].transport.open(["bash", "-c", "echo broken >&2; exit 3"])
    channel.reader.read()
    assert channel.close().startswith("broken\ncommand terminated with non-zero exit code")


@pytest.mark.soak
def test_a_second_remote_that_cannot_be_had_is_a_caveat_and_one_on_the_same_node_is_none(lab, namespace):
    pinned = {"pod_template": {"nodeName": "node1"}}
    lab.cluster(namespace.cluster(kubernetes=pinned), namespace.connection)
    backend = open_backend(lab.resolve(command="true").cluster, lab.credentials)
    with backend.second_remote() as second:
        assert second is None
    with faults.quota_used_up(namespace), pytest.raises(Caveat, match="exceeded quota"), backend.second_remote():
        pass


@pytest.mark.parametrize("may_watch", [True, False], ids=["role", "release 1's role"])
def test_all_jobs_share_one_watch_or_else_each_list(lab, namespace, monkeypatch, may_watch):
    if not may_watch:
        without = [{"op": "remove", "path": path} for path in ("/rules/0/verbs/2", "/rules/1/verbs/1")]
        namespace.kubectl("patch", "role", "trainflow", "--type=json", "-p", json.dumps(without))
    before, requests, send = sockets(), [], Api._request
    backends = {f"job-{n}": backend_of(lab, start_timeout=n) for n in range(1, 11)}
    for name, backend in backends.items():
        manifest = manifests.mover(backend.cluster, name, 1)
        backend.api.create({**manifest, "spec": {**manifest["spec"], "suspend": True}})
    monkeypatch.setattr(Api, "_request", lambda *args, **kwargs: requests.append(args) or send(*args, **kwargs))

    def phases(max_age):
        return [backend.observe(Job(name=name, path=""), max_age).phase for name, backend in backends.items()]

    assert [phases(1e-9 if may_watch else 600) for _ in range(5)] == [["queued"] * 10] * 5
    assert len(requests) == 4  # For Jobs and for pods, one list and one try at a watch.
    namespace.kubectl("delete", "jobs", "--all")
    eventually(lambda: phases(600 if may_watch else 0.1) == ["ended"] * 10)
    close_backends()
    eventually(lambda: sockets() <= before, 30)


def test_a_watcher_that_is_dropped_leaves_no_socket_to_its_pod(lab, namespace, said, caplog, monkeypatch):
    run = lab.stage(command="echo up; sleep 600")
    watch = train.advance(run, train.take_over(run, 0))
    close_backends()  # From here on this process is the triggerer, which never closes a back end.
    watcher = Watcher(watch, lab.credentials)
    eventually(lambda: watcher.poll() is not None and "[rank 0] up" in caplog.text)
    connected = sockets()
    monkeypatch.setattr("trainflow.transport.kubernetes.remote.IDLE_SECONDS", 0)
    eventually(lambda: len(connected - sockets()) >= 3, 30)  # The websocket and the two ends of its pipe.
    monkeypatch.setattr("trainflow.transport.kubernetes.remote.IDLE_SECONDS", 60)
    assert ending.cancel(run).state == "cancelled"


def test_throttling_and_full_quotas_are_waited_out_and_a_pod_that_its_node_refuses_is_relaunched(lab, namespace, said):
    run = lab.stage(command="until [ -e {{ output_dir }}/end ]; do sleep .2; done", recovery={"start_timeout": "30s"})
    with faults.refused_by_a_kubelet(namespace):
        with faults.quota_used_up(namespace, "services"):
            result = in_background(lambda: lab.drive(run))
            said("exceeded quota: full")
        eventually(lambda: run.read().attempts[0].cause)
    with faults.throttled(namespace):
        (namespace.volume / "runs" / run.id / "output/end").touch()
        said("429 Too Many Requests")
    record = result.result(150)
    assert [attempt.cause for attempt in record.attempts] == ["node_failure", "completed"]
    assert "OutOfcpu" in record.attempts[0].message


@pytest.mark.soak
@pytest.mark.parametrize(
    ("fault", "reason"),
    [(faults.without_capacity, "Unschedulable"), (faults.quota_used_up, "exceeded quota")],
    ids=["nodes", "quota"],
)
def test_a_relaunch_waits_for_room_past_the_start_timeout(lab, namespace, said, fault, reason):
    run, result = start(lab, 2, recovery={"start_timeout": "20s"})
    with fault(namespace):
        namespace.evict(pod_of(namespace, run, 1))
        eventually(lambda: len(attempts := run.read().attempts) == 2 and attempts[1].job_id, 150)
        said(reason)
        time.sleep(30)
    assert_resumed(lab, result, 2, "preempted")


@pytest.mark.soak
def test_a_pod_that_waits_for_its_peers_quota_does_not_time_out(lab, namespace, said):
    run = lab.stage(command="true", resources={"nodes": 3}, recovery={"start_timeout": "20s"})
    with faults.quota_used_up(namespace, room=1):
        result = in_background(lambda: lab.drive(run))
        said("exceeded quota")
        time.sleep(30)
    assert [attempt.cause for attempt in result.result(200).attempts] == ["completed"]


def test_no_other_user_of_the_volume_can_change_what_a_pod_runs(lab, namespace):
    record = lab.train(program="print('trained')")
    ours = [namespace.volume / "runs" / record.run_id, namespace.volume / "trees" / record.code.tree]
    paths = [path for top in ours for path in (top, *top.rglob("*")) if not path.is_symlink()]

    assert (record.error, "agent.pyz" in {path.name for path in paths}) == (None, True)
    assert [path for path in paths if path.stat().st_mode & stat.S_IWOTH] == []
    assert all(top.parent.stat().st_mode & stat.S_ISVTX for top in ours)


@pytest.mark.soak
def test_a_model_whose_image_has_another_user_than_the_moving_pod_trains(lab, kubernetes_bed):
    with kubernetes_bed.namespace() as namespace:
        lab.cluster(namespace.cluster_with_this_machine(setup=[]), namespace.connection)
        user = [("/spec/securityContext", {"runAsUser": 1234})]  # As if it were the image's.
        with faults.changing_pods(namespace, lambda pod: user if "subdomain" in pod["spec"] else []):
            keys = {
                "checkpoints": {"pattern": "step-{step}"},
                "image": "localhost/busybox:1",
                "resources": {"nodes": 2},
            }
            record = lab.train(command="id -u; touch here {{ output_dir }}/step-1", **keys)
        assert (record.error, lab.output(rank=0)) == (None, "1234\n")
        close_backends()


@pytest.mark.soak
@pytest.mark.timeout(3600)
def test_the_moving_pod_stages_a_million_files_and_then_a_new_version_of_them(lab, namespace):
    for index in range(1_000_000):
        if not index % 1000:
            (folder := lab.folder / f"set/train/n{index // 1000:08}").mkdir(parents=True)
        (folder / f"n{index // 1000:08}_{index:09}.JPEG").write_text(str(index))
    keys = {"command": "true", "data": {"d": "../../set"}}
    assert lab.stage(**keys).read().data["d"].files == 1_000_000
    lab.write("set/one-more", "new")
    assert lab.stage(**keys).read().data["d"].bytes_sent == 3
