"""The original DistributeTrain and FfDL files, through `trainflow import` and `trainflow run`, on real Kubernetes.

Each is changed only where it names something of its own site. The recorder stands for the frameworks.
"""

import json
import re
from pathlib import Path

import pytest

from tests.backends.test_kubernetes import TAKES_GPUS
from tests.workloads.parity import HERE, MNIST, assert_as_expected, fill, recorded_in, recording_code

pytestmark = pytest.mark.soak

ONEFLOW, FFDL = "oneflow-resnet50", "ffdl-tensorflow"
IMAGE = "localhost/python:1"


def import_from(lab, original, changes):
    text = original.read_text()
    for pattern, replacement in changes.items():
        text, count = re.subn(pattern, str(replacement), text)
        assert count, pattern
    return lab.cli("import", lab.write("original.yaml", text.encode())).stdout


def train(lab, namespace, text, *params, **keys):
    """Returns the run's record, and the folder in which its programs have recorded."""
    (records := namespace.volume / "records").mkdir()
    records.chmod(0o777)
    lab.write("configs/models/_imported.yaml", text.encode())
    lab.model(extends="_imported.yaml", env={"RECORD_TO": "/trainflow/records"}, **keys)
    return json.loads(lab.cli("run", "model", "--json", *(f"-p{param}" for param in params)).stdout), records


@TAKES_GPUS
def test_distribute_train_with_a_host_path_double_for_nfs(airflow_lab, namespace, reference):
    exports = namespace.volume / "exports"
    fill(exports / "dataset", "train/part-0")
    recording_code(exports / "train-manage/Classification/cnns", ONEFLOW)
    changes = {
        r"nfs:\s+path: /nfs/dubhe-prod/([\w-]+).*\s+server: .*": rf"hostPath: {{path: {exports}/\1}}",
        "node02": namespace.bed.kubectl("get", "nodes", "-o", "jsonpath={.items[-1].metadata.name}"),
        "gpu: 2": "gpu: 1",
        "16Gi": "256Mi",
        'cpu: "2"': "cpu: 100m",
    }
    text = import_from(airflow_lab, reference / f"workloads/{ONEFLOW}.distributetrain.yaml", changes)
    text = text.replace("=/model", "={{ output_dir }}")  # As a note of the import says, with `checkpoints`.

    record, records = train(airflow_lab, namespace, text, f"image={IMAGE}", checkpoints="auto")

    master, *workers = pods = recorded_in(records, "TRAINFLOW_NODE_RANK")
    addresses = ",".join(seen["address"] for seen in pods)
    for seen in pods:
        assert_as_expected(ONEFLOW, seen, output=f"/trainflow/runs/{record['run_id']}/output", addresses=addresses)
    assert (len(workers), master["logins"]) == (2, [seen["host"] for seen in workers for _ in range(2)])
    assert Path(record["checkpoint"]["path"], "conv1-weight/out").read_text() == "weights"


def test_ffdl_with_a_host_mount(airflow_lab, namespace, reference):
    data = fill(namespace.volume / "cosdata/local-dlaas-ci-tf-training-data", *MNIST)
    code = recording_code(airflow_lab.folder / "code", FFDL)
    text = import_from(
        airflow_lab, reference / "samples/ffdl/tf-model_manifest-hostmount.yml", {"/cosdata": data.parent}
    )

    record, records = train(airflow_lab, namespace, text, f"code={code}", image=IMAGE)

    (seen,) = recorded_in(records, "LEARNER_ID")
    assert_is_learner(seen, record, 1, 1)
    assert Path(record["directory"], "outputs/model/learner-1.pb").exists()


@pytest.mark.parametrize(("manifest", "learners"), [("tf-model_manifest.yml", 1), ("horovod_manifest_tfmnist.yml", 2)])
def test_ffdl_with_buckets(airflow_lab, namespace, reference, s3, manifest, learners):
    lab, data, results = airflow_lab, s3.bucket(), s3.bucket()
    s3.files.pipe({f"{data}/{name}": b"content" for name in MNIST})
    lab.credentials.connections["sl_internal_os"] = s3.connection
    lab.cluster(machine := namespace.cluster_with_this_machine())
    code = recording_code(lab.folder / "code", FFDL)
    (code / "tensorflow_mnist.py").write_bytes((HERE / "recorder.py").read_bytes())
    buckets = {"tf_training_data": data.removeprefix("s3://"), "tf_trained_model": results.removeprefix("s3://")}
    text = import_from(lab, reference / "samples/ffdl" / manifest, buckets)

    record, records = train(lab, namespace, text, f"code={code}", image=machine["image"])

    pods = recorded_in(records, "LEARNER_ID")
    assert len(pods) == len({seen["host"] for seen in pods}) == learners
    for learner, seen in enumerate(pods, 1):
        assert_is_learner(seen, record, learner, learners)
        assert seen["environment"].get("OMPI_COMM_WORLD_SIZE") == {2: "2"}.get(learners)
        assert s3.files.cat(f"{record['directory']}/outputs/model/learner-{learner}.pb") == b"weights"
    assert record["directory"].startswith(results)


def assert_is_learner(seen, record, learner, learners):
    given = seen["environment"]
    assert [given[name] for name in ("LEARNER_ID", "NUM_LEARNERS")] == [str(learner), str(learners)]
    assert (given["TRAINING_ID"], given["MODEL_DIR"]) == (record["run_id"], seen["directory"])
    assert {f"{name}_DIR" for name in ("RESULT", "CHECKPOINT", "LOG", "JOB_STATE")} <= {*seen["folders"]}
    assert (seen["data"], "src/network.py" in seen["archive"]) == (sorted(MNIST), True)
