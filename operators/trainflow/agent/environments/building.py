"""Runs the installer, in a new folder. A virtual environment cannot be moved, so it is built where it stays."""

from __future__ import annotations

import glob
import json
import os
import select
import subprocess
import tempfile
from typing import Callable, Mapping, Sequence

from trainflow.agent import files
from trainflow.agent.environments import scripts
from trainflow.agent.environments.inputs import Inputs
from trainflow.agent.job import environment
from trainflow.agent.job.output import Mask
from trainflow.agent.job.tools import containers
from trainflow.agent.protocol.environments import Built, Recipe
from trainflow.agent.protocol.layout import FORMAT
from trainflow.agent.serve import archives

Report = Callable[[bytes], object]
"""Is given what the installer prints, and nothing every few seconds while it is silent."""

_SAMPLE = 100
_TAIL_LINES = 25


def build(
    recipe: Recipe, folder: str, secrets: Mapping[str, str], like: dict[str, str] | None, report: Report
) -> Built:
    inputs, source, venv = Inputs(recipe), os.path.join(folder, "source"), os.path.join(folder, "venv")
    constraints, wanted = os.path.join(folder, "constraints.txt"), {**recipe.env, **secrets}
    shell = _Shell(Mask(secrets.values()), report)
    try:
        archives.unpack_once(recipe.archive, source, files.sha256_of(recipe.archive))
        files.write(constraints, "".join(f"{name}=={version}\n" for name, version in (like or {}).items()).encode())
        env = shell.after(recipe.setup, wanted, source)
        argv = ["bash", "-c", scripts.install(recipe, inputs, folder, constraints if like else None)]
        if recipe.container:
            argv, env = containers.entering(recipe.container, argv, env, source, wanted)
        shell.run(argv, env, source, f"cannot install {recipe.file}")
        with open(os.path.join(folder, "description.json")) as file:
            described = json.load(file)
        importable = [] if inputs.needs_source else [*_linked(venv, source), *inputs.importable]
        if not inputs.needs_source:  # So that no run can import the code of the one that built this.
            files.remove(source)
    except BaseException:
        files.remove(folder)
        raise
    names = sorted(name for name, _ in files.walk(venv) if not name.endswith(".pyc") and "/" in name)
    return Built(
        format=FORMAT,
        path=venv,
        python=described["python"],
        installer=described["installer"],
        packages=dict(sorted(described["packages"].items())),
        importable=list(dict.fromkeys(map(os.path.normpath, importable))),
        sample=["pyvenv.cfg", "bin/python", *names[:: len(names) // _SAMPLE + 1]],
        like=like,
    )


def _linked(venv: str, source: str) -> list[str]:
    """The folders of `source` that editable packages have put on the path."""
    lines: list[str] = []
    for path in glob.glob(f"{glob.escape(venv)}/lib/*/site-packages/*.pth"):
        with open(path, errors="replace") as file:
            lines += file.read().splitlines()
    top = os.path.realpath(source)
    paths = (os.path.realpath(line) for line in lines if line.startswith("/"))
    return [os.path.relpath(path, top) for path in paths if f"{path}/".startswith(f"{top}/")]


class _Shell:
    def __init__(self, mask: Mask, report: Report) -> None:
        self._mask = mask
        self._report = report

    def after(self, setup: Sequence[str], wanted: dict[str, str], cwd: str) -> dict[str, str]:
        """The variables of a login shell that has run `setup`."""
        with tempfile.TemporaryFile() as state:
            argv, env = environment.setup_command(setup, environment.inherited({}), wanted, cwd, state.fileno())
            self.run(argv, env, cwd, "the cluster's setup failed where the environment is built", state.fileno())
            state.seek(0)
            return dict(json.load(state)["env"])

    def run(self, argv: Sequence[str], env: dict[str, str], cwd: str, failure: str, *descriptors: int) -> None:
        process = subprocess.Popen(
            argv,
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=descriptors,
            start_new_session=True,
        )
        # Its input closes however this agent ends, even by SIGKILL.
        stop = ["bash", "-c", f"read -r _ || kill -KILL -- -{process.pid}"]
        with process, subprocess.Popen(stop, stdin=subprocess.PIPE, start_new_session=True) as guard:
            said = self._relay(process)
            code = process.wait()
            guard.communicate(b"it has ended\n")
        if code:
            tail = said.decode(errors="replace").strip().splitlines()[-_TAIL_LINES:]
            raise files.AgentError("\n    ".join([f"{failure}:", *tail]))

    def _relay(self, process: subprocess.Popen[bytes]) -> bytes:
        """Returns the end of its output. Only whole lines are reported, so that no secret is split."""
        assert process.stdout
        reader, said, unfinished = process.stdout.fileno(), b"", b""
        while (is_ready := select.select([reader], [], [], 2)[0]) or process.poll() is None:
            chunk = os.read(reader, 1 << 16) if is_ready else b""
            if is_ready and not chunk:
                break
            lines, end, unfinished = (unfinished + chunk).rpartition(b"\n")
            self._report(masked := self._mask(lines + end))
            said = (said + masked)[-(1 << 14) :]
        return said + self._mask(unfinished)
