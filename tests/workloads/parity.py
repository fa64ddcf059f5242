"""Runs a shipped model file on the recording program, and holds what a rank got against expected.yaml."""

import json
import posixpath
import re
from pathlib import Path

import yaml

from tests.beds import REPOSITORY

HERE = Path(__file__).parent
MODELS = REPOSITORY / "configs/models"
EXPECTED = yaml.safe_load((HERE / "expected.yaml").read_text())
MNIST = [Path(path).name for path in EXPECTED["ffdl-tensorflow"]["options"].values() if path.endswith(".gz")]


def shipped(lab, name, **changes):
    """A model in the lab that extends the shipped one, on the lab's cluster."""
    return lab.model(name, extends=str(MODELS / f"{name}.yaml"), **changes)


def from_the_manual(lab, base, *programs):
    """The model in docs/workloads.md that extends `base`. The recorder stands for its further programs."""
    blocks = re.findall(r"```yaml\n(.*?)```", (REPOSITORY / "docs/workloads.md").read_text(), re.DOTALL)
    (text,) = [block for block in blocks if block.startswith(f"extends: {base}.yaml")]
    lab.write("configs/models/_manual.yaml", text.replace(f"{base}.yaml", str(MODELS / f"{base}.yaml"), 1))
    for name in programs:
        lab.write(f"code/{name}", (HERE / "recorder.py").read_bytes())
    return lab.model("manual", extends="_manual.yaml")


def fill(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("content")
    return folder


def recording_code(folder, workload):
    """A code folder in which the recorder stands for the workload's program."""
    fill(folder, "src/network.py")
    (folder / EXPECTED[workload]["program"]).write_bytes((HERE / "recorder.py").read_bytes())
    return folder


def rank_table(*servers, ids=None):
    """A version 1.0 table. Each server is a list of device ids."""
    ranks = iter(range(1000))
    listed = [
        {
            "server_id": ids[index] if ids else f"192.0.2.{index + 1}",
            "device": [
                {"device_id": str(device), "device_ip": f"198.51.100.{rank + 1}", "rank_id": str(rank)}
                for device, rank in zip(devices, ranks, strict=False)
            ],
        }
        for index, devices in enumerate(servers)
    ]
    return {"version": "1.0", "server_count": str(len(listed)), "server_list": listed, "status": "completed"}


def recorded(lab, ranks):
    return [json.loads(re.search(r"RECORDED (.*)", lab.output(rank=rank))[1]) for rank in range(ranks)]


def recorded_in(folder, rank_variable):
    found = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    return sorted(found, key=lambda seen: int(seen["environment"][rank_variable]))


def options_of(seen):
    words, options = iter(seen["arguments"]), {}
    for word in words:
        name, joined, value = word.partition("=")
        assert name.startswith("--") and name[2:] not in options, word
        options[name[2:]] = value if joined else next(words)
    return options


def assert_as_expected(workload, seen, base="/", more_options=None, inherited=None, **values):
    """With `inherited`, the names of the variables that a script was given, it may set none but the expected."""
    expected = EXPECTED[workload]
    options, environment = (
        {name: text.format(**values) for name, text in expected[part].items()} for part in ("options", "environment")
    )
    assert seen["program"] == expected["program"]
    assert options_of(seen) == options | (more_options or {})
    assert {name: seen["environment"].get(name) for name in environment} == environment
    assert seen["directory"] == posixpath.join(base, expected["directory"].format(**values))
    if inherited is not None:
        assert seen["environment"].keys() - {*inherited, "PWD", "OLDPWD", "SHLVL", "_"} <= environment.keys()
