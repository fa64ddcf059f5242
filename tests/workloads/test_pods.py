"""The OneFlow and FfDL workloads on real Kubernetes. The recorder stands for the frameworks."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.backends.test_kubernetes import TAKES_GPUS
from tests.servers import program
from tests.workloads.parity import EXPECTED, MNIST, assert_as_expected, fill, recorded, recording_code, shipped
from trainflow.runs.attempts.plan import plan, rehearsal

ONEFLOW, FFDL = "oneflow-resnet50", "ffdl-tensorflow"
IMAGE = "localhost/python:1"
NFS = {"nfs_server": "192.0.2.7", "code_export": "/exports/code", "dataset_export": "/exports/images"}


def as_the_server_takes_it(namespace, config):
    text = plan(rehearsal(config)).files["job.yaml"]
    answer = namespace.kubectl("create", "--dry-run=server", "-o", "jsonpath={@}{'\\n'}", "-f", "-", input=text)
    return [found["spec"] for found in map(json.loads, answer.splitlines()) if found["kind"] == "Job"]


def test_the_original_oneflow_commands_give_what_is_expected(lab, reference):
    program("jq")  # The original commands call it.
    text = (reference / "workloads/oneflow-resnet50.distributetrain.yaml").read_text()
    spec = yaml.safe_load(re.sub(r"\{\{.*?\}\}", "unfilled", text))["spec"]
    expected = EXPECTED[ONEFLOW]
    env = {entry["name"]: str(entry["value"]) for entry in spec["env"]}
    # Builtins and programs that would touch this machine are replaced by doubles.
    hostfile = json.dumps([{"ip": f"192.0.2.{number}"} for number in (1, 2, 3)])
    doubles = f"cat() {{ echo '{hostfile}'; }}; cd() {{ to=$1; }}; rm() {{ :; }}; "
    doubles += """python3() { printf '%s\\n' "$to" "$@"; }; """

    for role in ("master", "slave"):
        directory, script, *arguments = subprocess.check_output(
            ["bash", "-c", doubles + spec[f"{role}Cmd"]], env={"PATH": "/usr/bin:/bin", **env}, text=True
        ).splitlines()
        seen = {"directory": directory, "program": script, "arguments": arguments, "environment": env}
        assert_as_expected(ONEFLOW, seen, output="/model", addresses="192.0.2.1,192.0.2.2,192.0.2.3")
        assert {name: str(value) for name, value in spec[f"{role}Resources"]["limits"].items()} == expected["amounts"]


def test_the_api_server_takes_oneflows_nfs_volumes_placement_and_resources(lab, namespace):
    config = lab.resolve(shipped(lab, ONEFLOW), {"image": IMAGE, "node": "node02", **NFS})

    jobs = as_the_server_takes_it(namespace, config)

    assert [job["completions"] for job in jobs] == [1, 2]
    for pod in (job["template"]["spec"] for job in jobs):
        (container,) = pod["containers"]
        volumes = {volume.pop("name"): volume for volume in pod["volumes"]}
        mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]}
        assert mounted["/dataset"] == {"nfs": {"server": "192.0.2.7", "path": "/exports/images"}}
        assert mounted["/workspace"] == {"nfs": {"server": "192.0.2.7", "path": "/exports/code"}}
        assert mounted["/dev/shm"] == {"emptyDir": {"medium": "Memory"}}
        assert container["resources"] == dict.fromkeys(("requests", "limits"), EXPECTED[ONEFLOW]["amounts"])
        assert container["securityContext"] == {"capabilities": {"add": ["IPC_LOCK"]}}
        assert pod["nodeSelector"] == {"kubernetes.io/hostname": "node02"}
        assert pod["tolerations"] == [
            {"key": "platform/node-isolate", "value": "prod-isolate-1", "effect": "NoSchedule"}
        ]


@TAKES_GPUS
@pytest.mark.soak
def test_oneflow_pods_find_and_log_in_to_each_other_with_a_host_path_double_for_nfs(lab, namespace):
    folder = namespace.volume / "exports"
    fill(folder / "dataset", *(f"{part}/part-{number}" for part in ("train", "validation") for number in range(6)))
    fill(folder / "dataset", "train/README")
    recording_code(folder / "code/Classification/cnns", ONEFLOW)
    small = {"accelerators": "gpu:1", "cpus_per_process": 0.1, "memory": "256Mi"}
    model = shipped(
        lab,
        ONEFLOW,
        resources=small,
        launcher={"worker_resources": small},
        kubernetes={
            "volumes": [{"name": name, "hostPath": {"path": str(folder / name)}} for name in ("dataset", "code")]
        },
    )
    node = namespace.bed.kubectl("get", "nodes", "-o", "jsonpath={.items[-1].metadata.name}")

    record = lab.train(model, {"image": IMAGE, "node": node, **NFS})

    assert (record.state, record.error) == ("succeeded", None)
    master, *workers = pods = recorded(lab, 3)
    addresses = [seen["address"] for seen in pods]
    roles = [{"ip": ip, "role": role} for ip, role in zip(addresses, ("master", "slave", "slave"), strict=True)]
    for seen in pods:
        assert_as_expected(ONEFLOW, seen, output=lab.run.workspace().folder.output, addresses=",".join(addresses))
        assert [json.loads(line) for line in seen["hostfile"].splitlines()] == [roles]
    assert master["logins"] == [seen["host"] for seen in workers for _ in range(2)]
    assert not namespace.kubectl("get", "jobs", "-o", "name", "-l", f"trainflow/job={record.run_id}-1")
    assert (record.checkpoint.format, record.checkpoint.step) == ("oneflow", 0)
    assert Path(record.checkpoint.path, "conv1-weight/out").read_text() == "weights"


def test_workers_run_their_own_command_with_their_own_resources(lab, namespace):
    limit = "cat /sys/fs/cgroup/memory.max 2>/dev/null || cat /sys/fs/cgroup/memory/memory.limit_in_bytes"
    launcher = {"type": "nodes", "worker_command": f"echo worker; {limit}", "worker_resources": {"memory": "128Mi"}}

    lab.train(command=f"echo master; {limit}", launcher=launcher, resources={"nodes": 2, "memory": "256Mi"})

    assert [lab.output(rank=rank).split() for rank in (0, 1)] == [
        ["master", str(256 << 20)],
        ["worker", str(128 << 20)],
    ]


def test_the_original_ffdl_command_gives_what_is_expected(reference):
    manifest = yaml.safe_load((reference / "samples/ffdl/tf-model_manifest-hostmount.yml").read_text())
    command = """python3() { printf '%s\\n' "$@"; }; """ + manifest["framework"]["command"].replace("\n", " ")

    program, *words = subprocess.check_output(["bash", "-c", command], env={"DATA_DIR": "/data"}, text=True).split()

    assert program == EXPECTED[FFDL]["program"]
    assert {name[2:]: value for name, value in zip(words[::2], words[1::2], strict=True)} == EXPECTED[FFDL]["options"]


def test_ffdl_learners_get_their_variables_and_the_archive_is_there_before_any_pod(lab, namespace, monkeypatch):
    folder = namespace.volume / "mnist"
    given = {
        "image": IMAGE,
        "code": str(recording_code(lab.folder / "code", FFDL)),
        "dataset": str(fill(folder, *MNIST)),
    }
    run = lab.run = lab.stage(shipped(lab, FFDL), given | {"nodes": 2})
    archive = namespace.volume / "runs" / run.id / "output/_submitted_code/model.zip"
    submit, in_place = run.workspace().backend.submit, []
    monkeypatch.setattr(
        run.workspace().backend, "submit", lambda *job: in_place.append(archive.exists()) or submit(*job)
    )

    record = lab.drive(run)

    assert (record.state, record.error, in_place) == ("succeeded", None, [True])
    values = {
        "code": run.workspace().folder.code(record.code.sha256),
        "output": run.workspace().folder.output,
        "run": run.id,
        "learners": 2,
    }
    for learner, seen in enumerate(recorded(lab, 2), 1):
        assert_as_expected(FFDL, seen, learner=learner, **values)
        assert {f"{name}_DIR" for name in ("DATA", "RESULT", "CHECKPOINT", "MODEL", "LOG", "JOB_STATE")} <= {
            *seen["folders"]
        }
        assert {"convolutional_network.py", "src/network.py"} <= set(seen["archive"])
        assert Path(record.directory, f"outputs/model/learner-{learner}.pb").exists()
    (job,) = as_the_server_takes_it(namespace, run.config)
    assert job["template"]["spec"]["containers"][0]["resources"]["limits"] == EXPECTED[FFDL]["amounts"]
