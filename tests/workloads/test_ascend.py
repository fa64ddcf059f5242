"""The two MindSpore workloads, and the ascend launcher under them. The recorder stands for MindSpore."""

import json
import os
import resource
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from tests.beds import WITH_THIS_PYTHON, eventually
from tests.lab import BIN, processes_of
from tests.workloads.parity import (
    HERE,
    assert_as_expected,
    fill,
    from_the_manual,
    options_of,
    rank_table,
    recorded,
    recorded_in,
    recording_code,
    shipped,
)
from trainflow.errors import ConfigError, TrainflowError

RESNET, BERT = "mindspore-resnet101", "mindspore-bert"
CORES = sorted(os.sched_getaffinity(0))
TASKSET_DOUBLE = '#!/bin/bash\nPINNED_TO=$(seq -s, ${2/-/ }) exec "${@:3}"\n'


def inputs(lab, workload, *servers, dataset=None, ids=None):
    return {
        "code": str(recording_code(lab.folder / "code", workload)),
        "dataset": dataset or str(fill(lab.folder / "data set", "part-0")),
        "rank_table": str(lab.write("table.json", json.dumps(rank_table(*servers, ids=ids)))),
    }


def on_hosts(lab, bed):
    """Points the lab at two hosts with disks of their own. Returns a folder that both have, with a file in it."""
    lab.cluster(bed.hosts(setup=[WITH_THIS_PYTHON]), bed.connection)
    folder = f"/srv/scratch/{uuid.uuid4().hex[:8]}"
    for node in ("n1", "n2"):
        fill(bed.path(folder, node), "part-0")
    return folder


def table_of(seen):
    return seen["environment"]["RANK_TABLE_FILE"]


def pinned_to(seen):
    return [int(core) for core in seen["environment"]["PINNED_TO"].split(",")]


def run_original(lab, script, folder, *arguments, ranks):
    """The scripts return at once, so their ranks are waited for here."""
    lab.write("bin/taskset", TASKSET_DOUBLE).chmod(0o755)
    env = {"PATH": f"{lab.folder}/bin:{BIN}:/usr/bin:/bin", "LANG": "C.UTF-8", "RECORD_TO": str(lab.folder / "seen")}
    folder.mkdir(exist_ok=True)
    # The ranks inherit this pipe, so it ends when the last of them does.
    reader, writer = os.pipe()
    subprocess.run(
        ["bash", shutil.copy(script, folder), *arguments], cwd=folder, env=env, check=True, pass_fds=[writer]
    )
    os.close(writer)
    with open(reader) as pipe:
        pipe.read()
    seen = recorded_in(lab.folder / "seen", "RANK_ID")
    assert len(seen) == ranks
    return seen, [*env, "PINNED_TO"]


@pytest.mark.parametrize("warm", [False, True], ids=["cold", "pretrained"])
def test_the_original_resnet_script_gives_each_rank_what_is_expected(lab, reference, warm):
    given = inputs(lab, RESNET, range(8), dataset=str(fill(lab.folder / "data", "part-0")))
    more = {"pre_trained": str(lab.write("start.ckpt", "weights"))} if warm else {}
    script, folder = reference / "workloads/mindspore-resnet101.sh", lab.folder / "code/scripts"

    ranks, names = run_original(lab, script, folder, given["rank_table"], given["dataset"], *more.values(), ranks=8)

    for rank, seen in enumerate(ranks):
        values = {"rank": rank, "dataset": given["dataset"], "table": given["rank_table"]}
        assert_as_expected(RESNET, seen, folder, more, names, **values)
        assert {"train.py", "src/network.py", "env.log", "log"} <= set(seen["files"])
        assert seen["cpus"] == CORES


@pytest.mark.parametrize("warm", [False, True], ids=["cold", "pretrained"])
def test_resnet_gives_each_of_eight_ranks_what_the_original_did(lab, warm):
    given = inputs(lab, RESNET, range(8))
    more = {"pre_trained": str(lab.write("start.ckpt", "weights"))} if warm else {}

    record = lab.train(shipped(lab, RESNET), given | {"pretrained": more.get("pre_trained", "")})

    assert (record.state, record.error) == ("succeeded", None)
    for rank, seen in enumerate(recorded(lab, 8)):
        values = {"rank": rank, "dataset": given["dataset"], "table": table_of(seen)}
        assert_as_expected(RESNET, seen, lab.run.workspace().folder.output, more, **values)
        assert {"train.py", "src/network.py", "env.log"} <= set(seen["files"])
        assert "RECORDED" in Path(seen["directory"], "log").read_text()
        assert (seen["cpus"], seen["table"]) == (CORES, Path(given["rank_table"]).read_text())
    assert sorted(record.checkpoint.files) == [f"train_parallel{rank}/network-1_10.ckpt" for rank in range(8)]


def test_env_log_holds_the_ranks_variables_and_no_secret(lab):
    lab.credentials.variables["key"] = "hunter2-hunter2"
    keys = {"secrets": {"API_KEY": {"variable": "key"}}, "setup": 'export ADDRESS="https://me:$API_KEY@example.org"'}

    lab.train(shipped(lab, RESNET, **keys), inputs(lab, RESNET, [5]) | {"processes_per_node": 1})

    text = Path(lab.run.workspace().folder.output, "train_parallel0/env.log").read_text()
    assert {"DEVICE_ID=5", "RANK_ID=0", "ADDRESS=https://me:***@example.org"} <= set(text.splitlines())
    assert "hunter2" not in text


def test_the_process_limit_is_raised_as_far_as_allowed(lab):
    lab.train(shipped(lab, RESNET, setup="ulimit -S -u 3000"), inputs(lab, RESNET, [0]) | {"processes_per_node": 1})

    soft, hard = recorded(lab, 1)[0]["process_limit"]
    assert soft == hard
    assert hard in (resource.RLIM_INFINITY, resource.getrlimit(resource.RLIMIT_NPROC)[1])


def test_a_failing_rank_fails_the_run_and_stops_the_others(lab):
    model = shipped(lab, RESNET, command='[ "$RANK_ID" != 5 ] || exit 7; sleep 600')

    record = lab.train(model, inputs(lab, RESNET, range(8)))

    assert (record.state, record.attempts[0].failed_rank) == ("failed", 5)
    eventually(lambda: not processes_of(record.run_id))


@pytest.mark.parametrize("param", ["rank_table", "dataset", "pretrained"])
def test_a_missing_input_is_named_before_anything_is_submitted(lab, param):
    given = inputs(lab, RESNET, range(8)) | {param: str(lab.folder / "mistyped")}

    with pytest.raises((ConfigError, TrainflowError), match=rf"{param}: .*mistyped"):
        lab.stage(shipped(lab, RESNET), given)


def test_a_table_for_other_ranks_is_refused_before_a_run_exists(lab):
    with pytest.raises(ConfigError, match=r"server 0 \(192.0.2.1\) has 8 device\(s\), but processes_per_node is 4"):
        lab.stage(shipped(lab, BERT), inputs(lab, BERT, range(8)) | {"processes_per_node": 4})

    assert not lab.store.exists()


def test_a_later_run_starts_from_the_last_ones_weights(lab):
    given = inputs(lab, RESNET, [0]) | {"processes_per_node": 1}
    lab.train(shipped(lab, RESNET), given)

    lab.train(RESNET, given | {"start_from": "latest"})

    assert Path(options_of(recorded(lab, 1)[0])["pre_trained"]).read_bytes() == b"\x0a\x03abc"


@pytest.mark.parametrize("count", [8, 2])
def test_the_original_bert_script_asks_a_taskset_double_for_twelve_cores_a_rank(lab, reference, count):
    given = inputs(lab, BERT, range(count), dataset="/corpus")
    script, folder = reference / "workloads/mindspore-bert.sh", Path(given["code"])

    arguments = (str(count), "40", "/corpus", "/schema.json", given["rank_table"])
    ranks, names = run_original(lab, script, folder, *arguments, ranks=count)

    for rank, seen in enumerate(ranks):
        values = {"dataset": "/corpus", "schema": "/schema.json", "table": given["rank_table"]}
        assert_as_expected(BERT, seen, folder, None, names, rank=rank, ranks=count, **values)
        assert pinned_to(seen) == list(range(12 * rank, 12 * rank + 12))


@pytest.mark.parametrize("count", [8, 2])
def test_bert_pins_twelve_cores_a_rank_on_a_96_core_double(lab, count):
    double = lab.write("python", f'#!/bin/sh\nexec {sys.executable} -I -S {HERE}/python_with_96_cores_double.py "$@"\n')
    double.chmod(0o755)
    lab.cluster({"type": "local", "python": str(double), "setup": [WITH_THIS_PYTHON]})
    given = inputs(lab, BERT, range(count)) | {"schema": str(lab.write("schema.json", "{}"))}

    record = lab.train(shipped(lab, BERT), given | ({} if count == 8 else {"processes_per_node": count}))

    assert (record.state, record.error) == ("succeeded", None)
    for rank, seen in enumerate(recorded(lab, count)):
        values = {"dataset": given["dataset"], "schema": given["schema"], "table": table_of(seen)}
        assert_as_expected(BERT, seen, lab.run.workspace().folder.output, rank=rank, ranks=count, **values)
        assert pinned_to(seen) == list(range(12 * rank, 12 * rank + 12))


def test_too_few_cores_on_a_host_are_refused_before_the_job(lab):
    given = inputs(lab, BERT, range(8)) | {"cores_per_rank": len(CORES)}

    with pytest.raises(TrainflowError, match=rf"needs {8 * len(CORES)} cores, and .* has {len(CORES)}; lower"):
        lab.stage(shipped(lab, BERT), given)


@pytest.mark.skipif(len(CORES) > 23, reason="this machine has the cores")
def test_too_few_cores_in_a_slurm_job_stop_it_before_any_rank(lab, slurm_bed):
    lab.cluster(slurm_bed.slurm(), slurm_bed.connection)
    given = inputs(lab, BERT, range(2), dataset="/etc/slurm") | {"processes_per_node": 2}

    record = lab.train(shipped(lab, BERT, resources={"accelerators": None}), given)

    assert [attempt.cause for attempt in record.attempts] == ["cannot_start"]
    assert f"bind_cpus needs 24 cores, but the job may use {len(CORES)} here" in record.error
    assert "RECORDED" not in lab.output()


def test_bert_really_pins_each_rank_on_two_hosts_and_follows_the_tables_order(lab, slurm_bed):
    dataset = on_hosts(lab, slurm_bed)
    addresses = [slurm_bed.ssh(f"getent hosts {node}").split()[0] for node in ("n2", "n1")]
    given = inputs(lab, BERT, [4, 6], [1, 0], dataset=dataset, ids=addresses)

    record = lab.train(shipped(lab, BERT), given | {"nodes": 2, "processes_per_node": 2, "cores_per_rank": 1})

    assert (record.state, record.error) == ("succeeded", None)
    ranks = recorded(lab, 4)
    assert [(seen["host"], options_of(seen)["device_id"], seen["environment"]["RANK_ID"]) for seen in ranks] == [
        ("n2", "4", "0"),
        ("n2", "6", "1"),
        ("n1", "1", "2"),
        ("n1", "0", "3"),
    ]
    assert [seen["cpus"] for seen in ranks] == [CORES[:1], CORES[1:2]] * 2
    assert {(seen["environment"]["RANK_SIZE"], seen["environment"]["DEVICE_NUM"]) for seen in ranks} == {("4", "2")}
    assert len(record.checkpoint.files) == 4


def test_resnet_runs_on_two_hosts_with_a_table_made_from_their_hccn_conf(lab, slurm_bed):
    folder = on_hosts(lab, slurm_bed)
    for number, node in enumerate(("n1", "n2")):
        lines = [f"address_{device}=198.51.{number}.{device}\nnetmask_{device}=255.255.255.0" for device in range(8)]
        slurm_bed.path(f"{folder}/hccn.conf", node).write_text("\n".join(["# address_9=203.0.113.9", *lines[::-1]]))
    model = shipped(lab, RESNET, launcher={"rank_table": None, "hccn_conf": f"{folder}/hccn.conf"})

    record = lab.train(model, inputs(lab, RESNET, dataset=folder) | {"nodes": 2})

    assert (record.state, record.error) == ("succeeded", None)
    ranks = recorded(lab, 16)
    (table,) = map(json.loads, {seen["table"] for seen in ranks})
    assert (table["version"], table["status"], table["server_count"]) == ("1.0", "completed", "2")
    assert len({server["server_id"] for server in table["server_list"]}) == 2
    assert [device for server in table["server_list"] for device in server["device"]] == [
        {"device_id": str(rank % 8), "device_ip": f"198.51.{rank // 8}.{rank % 8}", "rank_id": str(rank)}
        for rank in range(16)
    ]
    assert [(seen["host"], seen["environment"]["DEVICE_ID"]) for seen in ranks] == [
        (node, str(device)) for node in ("n1", "n2") for device in range(8)
    ]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (None, "No such file or directory; give launcher.rank_table"),
        ("address_0=192.0.2.1\naddress_1=\nx=y", "lists 1"),
    ],
)
def test_an_hccn_conf_that_cannot_give_a_table_stops_the_job(lab, text, complaint):
    path = lab.write("hccn.conf", text) if text else lab.folder / "absent"
    launcher = {"type": "ascend", "hccn_conf": str(path)}

    record = lab.train(command="echo trained", launcher=launcher, resources={"accelerators": "npu:2"})

    assert [attempt.cause for attempt in record.attempts] == ["cannot_start"]
    assert complaint in record.error


def test_the_manuals_resnet_is_evaluated_by_one_process_on_the_stored_checkpoint(lab, slurm_bed):
    folder = on_hosts(lab, slurm_bed)
    given = inputs(lab, RESNET, range(8), dataset=folder) | {"validation": folder}

    record = lab.train(from_the_manual(lab, RESNET, "eval.py"), given)

    assert (record.error, record.metrics) == (None, {"top1": 0.78})
    lab.run = lab.run.child("evaluate")
    (seen,) = recorded(lab, lab.run.config.model.world_size)
    assert (bytes.fromhex(seen["weights"]), seen["environment"]["DEVICE_ID"]) == (b"\x0a\x03abc", "0")
