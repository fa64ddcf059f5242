"""Reads HCCL rank tables of every published shape, and checks one against what a model asks for."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from trainflow.errors import ConfigError
from trainflow.spec.document import Place, read_text
from trainflow.spec.keys.fields import Section


class Device(NamedTuple):
    rank: int
    device_id: int


class Server(NamedTuple):
    id: str
    devices: tuple[Device, ...]


class RankTable(Section):
    text: str
    """The file as HCCL will get it, including keys that trainflow does not know."""
    servers: tuple[Server, ...]


class _Entry(NamedTuple):
    where: str
    server: str
    rank: int
    device_id: int


def read_rank_table(path: Path, nodes: int, per_node: int) -> RankTable:
    text = read_text(path, limit=16 << 20)
    try:
        table = json.loads(text)
        if not isinstance(table, dict):
            raise ValueError("expected a JSON object")
        if table.get("status") != "completed":
            raise ValueError(f'status is {table.get("status")!r}; HCCL reads a table only once it is "completed"')
        servers = _servers(_current_entries(table) if "server_list" in table else _old_entries(table))
        _check_shape(table, servers, nodes, per_node)
    except json.JSONDecodeError as error:
        place = Place(path, error.lineno)
        raise ConfigError(f"{place}: not valid JSON ({error.msg}); check commas and quotes") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{Place(path)}: {error}") from None
    return RankTable(text=text, servers=servers)


def _children(parent: dict[str, Any], key: str, where: str = "") -> list[tuple[str, dict[str, Any]]]:
    children = parent.get(key)
    if not children or not isinstance(children, list) or not all(isinstance(child, dict) for child in children):
        raise ValueError(f"{where}{key} is missing or empty; is this an HCCL rank table?")
    return [(f"{where}{key}[{index}].", child) for index, child in enumerate(children)]


def _number(entry: dict[str, Any], key: str, where: str) -> int:
    value = entry.get(key)
    if not isinstance(value, str) or not re.fullmatch(r"[0-9]+", value):
        raise ValueError(f'{where}{key} is {json.dumps(value)}; HCCL needs a number in quotes, such as "0"')
    return int(value)


def _current_entries(table: dict[str, Any]) -> list[_Entry]:
    # Published tables often give every server the same dummy address, so servers are told apart by position.
    entries = []
    for outer, server in _children(table, "server_list"):
        key = f"{outer}={server.get('server_id')}"
        for where, device in _children(server, "device", outer):
            entries.append(_Entry(where, key, _number(device, "rank_id", where), _number(device, "device_id", where)))
    return entries


def _old_entries(table: dict[str, Any]) -> list[_Entry]:
    groups = _children(table, "group_list")
    instances = [found for where, group in groups for found in _children(group, "instance_list", where)]
    by_pod = all("rank_id" not in instance and "pod_name" in instance for _, instance in instances)
    if by_pod:
        instances = _in_pod_order(instances)
    entries: list[_Entry] = []
    for outer, instance in instances:
        first = len(entries) if by_pod else _number(instance, "rank_id", outer)
        server = f"{outer if by_pod else ''}={instance.get('server_id')}"
        for offset, (where, device) in enumerate(_children(instance, "devices", outer)):
            entries.append(_Entry(where, server, first + offset, _number(device, "device_id", where)))
    return entries


def _in_pod_order(instances: list[tuple[str, dict[str, Any]]]) -> list[tuple[str, dict[str, Any]]]:
    numbered: dict[int, tuple[str, dict[str, Any]]] = {}
    for where, instance in instances:
        suffix = re.search(r"[0-9]+$", str(instance["pod_name"]))
        if len(instances) > 1 and (not suffix or int(suffix[0]) in numbered):
            cure = "ranks follow the number that ends it, so give each pod one of its own"
            raise ValueError(f"{where}pod_name is {json.dumps(instance['pod_name'])}; {cure}")
        numbered[int(suffix[0]) if suffix else 0] = where, instance
    return [numbered[number] for number in sorted(numbered)]


def _servers(entries: list[_Entry]) -> tuple[Server, ...]:
    grouped: dict[str, list[Device]] = {}
    for rank, entry in enumerate(sorted(entries, key=lambda entry: entry.rank)):
        where = entry.where.rstrip(".")
        if entry.rank != rank:
            raise ValueError(f"{where} has rank {entry.rank} where {rank} is due; number ranks from 0, each once")
        if entry.server in grouped and entry.server != list(grouped)[-1]:
            raise ValueError(f"{where} has rank {rank}, apart from its server's others; keep a server's ranks together")
        devices = grouped.setdefault(entry.server, [])
        if entry.device_id in (device.device_id for device in devices):
            raise ValueError(f"{where} uses device {entry.device_id} a second time on its server")
        devices.append(Device(rank, entry.device_id))
    return tuple(Server(key.partition("=")[2], tuple(devices)) for key, devices in grouped.items())


def _check_shape(table: dict[str, Any], servers: tuple[Server, ...], nodes: int, per_node: int) -> None:
    if "server_count" in table and _number(table, "server_count", "") != len(servers):
        raise ValueError(f"server_count is {table['server_count']}, but {len(servers)} are listed; correct one")
    if len(servers) != nodes:
        names = ", ".join(server.id for server in servers[:8])
        raise ValueError(f"the table lists {len(servers)} server(s) ({names}), but nodes is {nodes}; change one")
    for index, server in enumerate(servers):
        if len(server.devices) != per_node:
            found = f"server {index} ({server.id}) has {len(server.devices)} device(s)"
            raise ValueError(f"{found}, but processes_per_node is {per_node}; change one")
