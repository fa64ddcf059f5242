"""Counts a host's accelerators and picks a job's, where no scheduler does."""

from __future__ import annotations

import glob
import os
import re
import subprocess
from pathlib import Path
from typing import Mapping

from trainflow.agent.files import AgentError
from trainflow.agent.protocol.launch import Share

_ASCEND_DEVICES = "/dev/davinci[0-9]*"
_AMD_NODES = "/sys/class/kfd/kfd/topology/nodes/*/gpu_id"


def _nvidia(env: Mapping[str, str]) -> list[str] | None:
    try:
        done = subprocess.run(["nvidia-smi", "-L"], env=env, input="", capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return None
    if "No devices" in done.stdout:
        return []
    names = re.findall(r"^GPU \d+: (.*?)(?: \(UUID.*)?$", done.stdout, re.MULTILINE)
    # A GPU that is split with MIG is not one device.
    return None if done.returncode or not names or "MIG-" in done.stdout else names


def _amd(_: Mapping[str, str]) -> list[str] | None:
    try:
        return ["" for path in glob.glob(_AMD_NODES) if Path(path).read_text().strip() != "0"] or None  # 0 is a CPU.
    except OSError:
        return None


def _ascend(_: Mapping[str, str]) -> list[str] | None:
    return ["" for _ in glob.glob(_ASCEND_DEVICES)] or None


_KINDS = {
    "gpu": ("CUDA_VISIBLE_DEVICES", _nvidia),
    "nvidia.com/gpu": ("CUDA_VISIBLE_DEVICES", _nvidia),
    "dcu": ("ROCR_VISIBLE_DEVICES", _amd),
    "amd.com/gpu": ("ROCR_VISIBLE_DEVICES", _amd),
    "npu": ("ASCEND_RT_VISIBLE_DEVICES", _ascend),
}


def variable(kind: str) -> str | None:
    """The variable that limits a program to some of the devices."""
    return _KINDS[kind][0] if kind in _KINDS else None


def available(kind: str, env: Mapping[str, str]) -> dict[str, str] | None:
    """The ids and names of the devices that `env` may use. None if they cannot be counted."""
    name, find = _KINDS[kind]
    names = find(env)
    found = None if names is None else {str(index): model for index, model in enumerate(names)}
    if name not in env:
        return found
    allowed = [id for id in env[name].replace(" ", "").split(",") if re.match(r"\d|GPU-|MIG-", id)]
    if found is None:
        return dict.fromkeys(allowed, "")
    return {id: found.get(id, "") for id in allowed if id in found or not id.isdecimal()}


def assign(share: Share, env: Mapping[str, str], wanted: Mapping[str, str]) -> dict[str, str]:
    """The variables that give a node its devices. There are none if the model's `env` or `setup` has chosen."""
    name = variable(share.device_kind)
    if not name or name in wanted or env.get(name) != os.environ.get(name):
        return {}
    if (found := available(share.device_kind, env)) is None:
        found = {str(index): "" for index in range(share.devices)}
    if len(found) < share.devices:
        problem = f"accelerators asks for {share.devices} {share.device_kind}, and the host has {len(found)}"
        raise AgentError(f"{problem}; ask for fewer")
    ids = sorted(found, key=lambda id: _plain(share.device_model) not in _plain(found[id]))
    # CUDA numbers the fastest first unless told to follow nvidia-smi. A list that was inherited is in CUDA's order.
    reorder = name.startswith("CUDA") and not env.keys() & {name, "CUDA_DEVICE_ORDER"}
    return {name: ",".join(ids[: share.devices]), **({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"} if reorder else {})}


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
