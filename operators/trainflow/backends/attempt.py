"""What a back end is given to render: one attempt's paths, data and commands, with the templates filled in."""

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from trainflow.agent.checkpoints.areas import search_folders
from trainflow.agent.observations import Outcome
from trainflow.agent.protocol.launch import Command, Scratch, Share
from trainflow.agent.protocol.layout import AttemptFolder, Root, RunFolder
from trainflow.artifacts.datasets import Staged
from trainflow.artifacts.search import search_for
from trainflow.errors import ConfigError
from trainflow.spec.config import Config
from trainflow.spec.keys.model import Model
from trainflow.spec.keys.resources import NodeResources
from trainflow.spec.templates import jinja
from trainflow.spec.templates.arguments import taking_arguments
from trainflow.spec.templates.shell import SHELL_SHEBANG, render_script

BASH = ["bash", "-eo", "pipefail", "-c"]
_SHELL_CALL = re.compile(r"(^|[ /])(ba|da|z)?sh (-\w+ )*-\w*c$")
_LONGEST_ARGUMENT = 100_000  # Linux allows 128 KiB, which a long list of files can pass.


class DataPath(str):
    """`data.NAME` in a template: a path that can list its files."""

    list_files: Callable[[], list[str]]

    @cached_property
    def files(self) -> list[str]:
        return self.list_files()


@dataclass(frozen=True)
class Attempt:
    config: Config
    number: int = 1
    code_sha256: str | None = None
    data: Mapping[str, Staged] = field(default_factory=dict)
    list_files: Callable[[Staged], list[str]] = lambda staged: [f"{staged.path}/EACH-FILE"]
    resume_from: str = ""
    start_from: str = ""
    """The warm start, or the checkpoint to evaluate."""
    history: Sequence[Outcome] = ()
    """How the run's earlier attempts ended."""
    codes: Sequence[str | None] = ()
    """The hashes of the code that they ran."""
    excluded: Sequence[str] = ()
    """The machines that they blamed."""
    environment_key: str = "KEY"
    tracking: Mapping[str, str] = field(default_factory=dict)
    """The variables for its trackers' clients."""

    @property
    def name(self) -> str:
        return job_name(self.config.run.id, self.number)

    @property
    def run(self) -> RunFolder:
        return Root(self.config.cluster.root).run(self.config.run.id)

    @property
    def folder(self) -> AttemptFolder:
        return self.run.attempt(self.number)

    @property
    def code(self) -> str:
        return self.run.code(self.code_sha256)

    @property
    def workdir(self) -> str:
        return posixpath.normpath(posixpath.join(self.code, self.config.model.workdir or ""))

    @property
    def in_place(self) -> list[str]:
        """The paths of the datasets that are outside the cluster's root."""
        return [staged.path for staged in self.data.values() if staged.path and not staged.tree]

    @property
    def output_folders(self) -> list[str]:
        """The folders that are made for the program before it starts."""
        return sorted({self.run.output, search_folders(self.run, search_for(self.config.model))[0]})

    @cached_property
    def scratch(self) -> Scratch | None:
        """The datasets that each node copies to its own disk, if there are any.

        A preprocessing step reads the cache itself, since its output may name its inputs by their paths.
        """
        if not self.config.cluster.scratch or self.config.makes:
            return None
        folder = posixpath.join(self.config.cluster.scratch, f"trainflow-{self.name}")
        wanted = {name: staged.path for name, staged in self.data.items() if staged.scratch and staged.path}
        copies = {_copy_of(path, name, folder): path for name, path in wanted.items()}
        return Scratch(folder, copies) if copies else None

    @cached_property
    def data_paths(self) -> dict[str, DataPath]:
        return {name: self._data_path(name, staged) for name, staged in self.data.items()}

    def _data_path(self, name: str, staged: Staged) -> DataPath:
        scratch = self.scratch if staged.scratch and staged.path else None
        path = DataPath(_copy_of(staged.path, name, scratch.folder) if scratch else staged.path)
        path.list_files = lambda: [path + file.removeprefix(staged.path) for file in self.list_files(staged)]
        return path

    @cached_property
    def _context(self) -> dict[str, Any]:
        stage = self.config.stage
        return {
            "params": self.config.params,
            "run": stage.run if stage else self.config.run,
            "checkpoint": self.start_from,
            "data": self.data_paths,
            "output_dir": self.run.output,
            "resume_from": self.resume_from,
            "start_from": self.start_from,
            "nodes": self.config.model.nodes,
            "world_size": self.config.model.world_size,
        }

    def resuming(self, path: str) -> "Attempt":
        other = replace(self, resume_from=path)
        vars(other)["data_paths"] = self.data_paths  # So that a dataset's files are listed once.
        return other

    def environment(self) -> dict[str, str]:
        with self._rendering("env"):
            own = {name: jinja.render(value, self._context) for name, value in self.config.model.env.items()}
        return {
            "PYTHONUNBUFFERED": "1",
            **self.tracking,
            **own,
            "TRAINFLOW_RUN_ID": self.config.run.id,
            "TRAINFLOW_ATTEMPT": str(self.number),
            "TRAINFLOW_OUTPUT_DIR": self.run.output,
            "TRAINFLOW_RESUME_FROM": self.resume_from,
            "TRAINFLOW_START_FROM": self.start_from,
            **({"TRAINFLOW_CHECKPOINT": self.start_from} if self.config.evaluates else {}),
            "TRAINFLOW_NUM_NODES": str(self.config.model.nodes),
            **{f"TRAINFLOW_DATA_{name.upper()}": str(path) for name, path in self.data_paths.items()},
        }

    def setup(self) -> list[str]:
        with self._rendering("setup"):
            return [render_script(step, self._context) for step in self.config.model.setup]

    def command(self, written: str | tuple[str, ...]) -> Command:
        launcher, extra = self.config.model.launcher, self.config.model.arguments
        takes_script = launcher.takes_bare_script
        with self._rendering("command"):
            if not isinstance(written, str):
                argv = self._render_words(written)
                if extra and _SHELL_CALL.search(" ".join(argv[-5:-1])):
                    argv[-1:] = [taking_arguments(argv[-1]), "sh"]
                return Command([*(["python"] if takes_script and argv[0].endswith(".py") else []), *argv, *extra])
            is_script = takes_script and re.match(r"[\w./-]+\.py(\s|$)", written)
            script = render_script(launcher.edit(f"python {written}" if is_script else written), self._context)
            if extra and (SHELL_SHEBANG.match(script) or not script.startswith("#!")):
                script = taking_arguments(script)
        if script.startswith("#!"):
            return Command(extra, script)
        if len(script.encode(errors="replace")) > _LONGEST_ARGUMENT:
            return Command(extra, f"#!/usr/bin/env bash\nset -eo pipefail\n{script}")
        return Command([*BASH, script, *(("bash", *extra) if extra else ())])

    def _render_words(self, written: tuple[str, ...]) -> list[str]:
        argv: list[str] = []
        for word in written:
            for_a_shell = _SHELL_CALL.search(" ".join(argv[-4:]))
            argv += jinja.words((render_script if for_a_shell else jinja.evaluate)(word, self._context))
        return argv

    @contextmanager
    def _rendering(self, key: str) -> Iterator[None]:
        try:
            yield
        except jinja.TemplateError as error:
            raise ConfigError(f"{self.config.where(key)}: {error}") from None


def job_name(run_id: str, attempt: int) -> str:
    return f"{run_id}-{attempt}"


def shares(model: Model) -> list[Share]:
    """What the model asks of its first node, and of the others if that differs."""

    def share(resources: NodeResources) -> Share:
        threads = max(1, int(resources.cpus_per_process)) if resources.cpus_per_process else 0
        devices = resources.devices
        return Share(threads, devices.kind, devices.model or "", devices.number) if devices else Share(threads)

    return [share(resources) for resources in (model.resources, model.launcher.needs.worker_resources) if resources]


def _copy_of(path: str, name: str, scratch: str) -> str:
    return f"{scratch}/{name}/{posixpath.basename(path)}"
