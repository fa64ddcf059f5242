"""What the ascend launcher needs of a node: its devices, the rank table, and a directory for each rank."""

from __future__ import annotations

import json
import os
import re
import shutil
from typing import Any

from trainflow.agent import files
from trainflow.agent.protocol.layout import LONG_AGO


def read_devices(path: str, count: int) -> list[tuple[int, str]]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            found = re.findall(r"^[ \t]*address_(\d+)[ \t]*=[ \t]*(\S+)", file.read(), re.MULTILINE)
    except OSError as error:
        raise files.AgentError(f"cannot read {path}: {error.strerror}; give launcher.rank_table instead") from None
    devices = sorted({int(device): address for device, address in found}.items())
    if len(devices) < count:
        raise files.AgentError(f"{path} lists {len(devices)} device(s), but processes_per_node is {count}")
    return devices[:count]


def arrange(given: dict[str, Any] | None, peers: list[dict[str, Any]], node: int, path: str) -> list[list[int]]:
    """Write the rank table to `path`. Returns this node's (rank, device) pairs."""
    addresses = [peer["address"] for peer in peers]
    table = given or _generate(peers)
    files.write(path, table["text"].encode())
    ids = [server_id for server_id, _ in table["servers"]]
    # A scheduler hands out nodes in its own order, so a table that names them decides.
    index = ids.index(addresses[node]) if sorted(ids) == sorted(addresses) and len(set(ids)) == len(ids) else node
    return list(table["servers"][index][1])


def _generate(peers: list[dict[str, Any]]) -> dict[str, Any]:
    listed, servers = [], []
    for node, peer in enumerate(peers):
        ranked = list(enumerate(peer["devices"], node * len(peer["devices"])))
        entries = [{"device_id": str(device), "device_ip": ip, "rank_id": str(rank)} for rank, (device, ip) in ranked]
        listed.append({"server_id": peer["address"], "device": entries, "host_nic_ip": "reserve"})
        servers.append((peer["address"], [[rank, device] for rank, (device, _) in ranked]))
    table = {"version": "1.0", "server_count": str(len(peers)), "server_list": listed, "status": "completed"}
    return {"text": json.dumps(table, indent=2), "servers": servers}


def make_rank_folder(folder: str, code: str, env: dict[str, bytes]) -> None:
    """Give a rank its own copy of the code, and a record of its environment."""
    shutil.copytree(code, folder, dirs_exist_ok=True, copy_function=_copy_as_old)
    lines = (b"%s=%s\n" % (os.fsencode(name), value) for name, value in sorted(env.items()))
    files.write(os.path.join(folder, "env.log"), b"".join(lines))


def _copy_as_old(source: str, target: str) -> None:
    shutil.copy(source, target)
    os.utime(target, (os.stat(target).st_atime, LONG_AGO))
