"""Reading HCCL rank tables, and refusing those that disagree with the model."""

import json

import pytest

from tests.workloads.parity import rank_table
from trainflow.errors import ConfigError
from trainflow.spec.rank_table import read_rank_table

TWO_SERVERS = [[(0, 4), (1, 6)], [(2, 1), (3, 0)]]
"""Each server's ranks, with their devices."""


def current():
    return rank_table([4, 6], [1, 0])


def super_pod():
    table = current() | {"version": "1.2", "super_pod_list": [{"super_pod_id": "0", "server_list": []}]}
    for server in table["server_list"]:
        server["host_ip"] = server["server_id"]
        for device in server["device"]:
            device["super_device_id"] = str(4096 + int(device["rank_id"]))
    return table


def grouped(instances):
    return {"status": "completed", "group_count": "1", "group_list": [{"instance_list": instances}]}


def old():
    return grouped(
        [
            {"rank_id": device.pop("rank_id"), "server_id": server["server_id"], "devices": [device]}
            for server in current()["server_list"]
            for device in server["device"]
        ][::-1]
    )


def modelarts():
    pods = zip(("job7-worker-9", "job7-worker-10"), current()["server_list"], strict=True)
    return grouped(
        [
            {
                "pod_name": name,
                "server_id": server["server_id"],
                "devices": [{key: device[key] for key in ("device_id", "device_ip")} for device in server["device"]],
            }
            for name, server in pods
        ][::-1]
    )


def read(tmp_path, table, nodes=2, per_node=2):
    (path := tmp_path / "table.json").write_bytes(table if isinstance(table, bytes) else json.dumps(table).encode())
    return read_rank_table(path, nodes, per_node)


def ranks_of(table):
    return [list(server.devices) for server in table.servers]


@pytest.mark.parametrize("shape", [old, modelarts, current, super_pod])
def test_every_shape_gives_each_servers_ranks_and_devices(tmp_path, shape):
    table = read(tmp_path, shape())

    assert ranks_of(table) == TWO_SERVERS
    assert [server.id for server in table.servers] == ["192.0.2.1", "192.0.2.2"]
    assert json.loads(table.text) == shape()


@pytest.mark.parametrize(
    ("name", "devices"),
    [
        ("old_1_device", [[1]]),
        ("old_8_devices", [range(8)]),
        ("v1_2_devices", [range(2)]),
        ("v1_2_servers", [range(8), range(8)]),
    ],
)
def test_published_tables_are_read(reference, name, devices):
    table = read_rank_table(reference / f"samples/hccl/{name}.json", len(devices), len(devices[0]))

    assert ranks_of(table) == [list(enumerate(ids, node * len(ids))) for node, ids in enumerate(devices)]


def test_a_table_saved_on_windows_reaches_hccl_as_plain_json(tmp_path):
    text = json.dumps(current(), indent=2)

    assert read(tmp_path, text.replace("\n", "\r\n").encode("utf-8-sig")).text == text


def test_a_table_that_is_not_utf_8_is_refused_with_the_cure(tmp_path):
    with pytest.raises(ConfigError, match=":1: this is not UTF-8 text; save the file as UTF-8"):
        read(tmp_path, json.dumps(current()).encode("utf-16"))


@pytest.mark.parametrize(
    ("nodes", "per_node", "complaint"),
    [
        (1, 2, "the table lists 2 server(s) (192.0.2.1, 192.0.2.2), but nodes is 1"),
        (2, 8, "server 0 (192.0.2.1) has 2 device(s), but processes_per_node is 8"),
    ],
)
def test_a_table_for_another_request_is_refused(tmp_path, nodes, per_node, complaint):
    with pytest.raises(ConfigError) as refusal:
        read(tmp_path, current(), nodes, per_node)

    assert complaint in str(refusal.value)


@pytest.mark.parametrize(
    ("shape", "before", "after", "complaint"),
    [
        (current, '"completed"', '"initializing"', "status is 'initializing'"),
        (current, '"server_count": "2"', '"server_count": "3"', "server_count is 3, but 2 are listed"),
        (current, '"rank_id": "3"', '"rank_id": "2"', "server_list[1].device[1] has rank 2 where 3 is due"),
        (current, '"rank_id": "3"', '"rank_id": "7"', "server_list[1].device[1] has rank 7 where 3 is due"),
        (current, '"rank_id": "3"', '"rank_id": 3', "server_list[1].device[1].rank_id is 3; HCCL needs a number in q"),
        (current, '"device_id": "6"', '"device_id": "4"', "server_list[0].device[1] uses device 4 a second time"),
        (current, '"device"', '"devices"', "server_list[0].device is missing or empty"),
        (old, '"device_id": "6"', '"id": "6"', "group_list[0].instance_list[2].devices[0].device_id is null"),
        (modelarts, "worker-10", "worker-9", "group_list[0].instance_list[1].pod_name"),
        (modelarts, "worker-10", "worker", "group_list[0].instance_list[0].pod_name"),
    ],
)
def test_a_wrong_entry_is_named(tmp_path, shape, before, after, complaint):
    with pytest.raises(ConfigError) as refusal:
        read(tmp_path, json.dumps(shape()).replace(before, after).encode())

    assert complaint in str(refusal.value)


def test_ranks_that_alternate_between_servers_are_refused(tmp_path):
    table = current()
    first, second = (server["device"] for server in table["server_list"])
    first[1]["rank_id"], second[0]["rank_id"] = "2", "1"

    with pytest.raises(ConfigError, match=r"server_list\[0\].device\[1\] has rank 2, apart from its server's others"):
        read(tmp_path, table)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [(b'{\n"status": "completed",\n"a": }', "table.json:3: not valid JSON"), (b"[]", "expected a JSON object")],
)
def test_what_is_no_table_is_refused(tmp_path, text, complaint):
    with pytest.raises(ConfigError, match=complaint):
        read(tmp_path, text)


def test_validate_names_the_models_line_and_the_tables_entry(lab):
    lab.write("table.json", json.dumps(rank_table([0, 1], [0])))
    keys = {"resources": {"nodes": 2, "accelerators": "npu:2"}, "command": "true"}
    lab.cluster({"type": "slurm", "root": "/shared"})
    lab.model(launcher={"type": "ascend", "rank_table": "../../table.json"}, **keys)

    done = lab.cli("validate", status=2)

    assert "model.yaml:4: launcher.rank_table: table.json: server 1 (192.0.2.2) has 1 device(s)" in done.stderr
