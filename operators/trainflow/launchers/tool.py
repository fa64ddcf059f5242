"""The base of launchers that run a tool such as torchrun. The tool starts a shim in place of each rank."""

import re
from collections.abc import Iterator
from typing import ClassVar

from trainflow.agent.job.tools.shims import RANK
from trainflow.agent.protocol.launch import Launch, Process
from trainflow.agent.protocol.layout import AttemptFolder
from trainflow.launchers.ranks import ranks
from trainflow.spec.config import Config
from trainflow.spec.keys.fields import Line, Text
from trainflow.spec.keys.launcher import Launcher
from trainflow.spec.keys.model import Model
from trainflow.spec.loading.validation import Problem, at


class Tool(Launcher):
    tool_name: ClassVar[str]
    owned_options: ClassVar[str] = ""
    """A regular expression for the options that trainflow sets."""
    rank_variables: ClassVar[tuple[str, ...]] = ("RANK",)
    before_shim: ClassVar[tuple[str, ...]] = ()

    args: tuple[Text, ...] = ()
    """More arguments for the tool that starts the ranks, such as torchrun, mpirun or `ray start`."""
    program: Line | None = None
    """The name or path of the tool, if it is not the usual one."""

    def options(self, model: Model) -> list[list[str]]:
        """The tool's options on each node that runs it. The agent fills in `${NAME}`."""
        raise NotImplementedError

    def problems(self, model: Model) -> Iterator[Problem]:
        for index, word in enumerate(self.args):
            if re.fullmatch(self.owned_options, word.partition("=")[0]):
                yield at(("launcher", "args", index), f"trainflow sets '{word}' itself, from 'resources'; remove it")

    def configure(self, launch: Launch, config: Config, folder: AttemptFolder) -> Launch:
        words = (self.program or self.tool_name, *self.args, *self.before_shim, f"{folder.shims}/{RANK}")
        program, *rest = (word.replace("$", "$$") for word in words)
        options = enumerate(self.options(config.model))
        tools = [Process(node, self.tool_name, argv=[program, *own, *rest]) for node, own in options]
        processes = [*tools, *ranks(config.model, self.tool_name)]
        return launch._replace(processes=processes, shims=True, rank_variables=self.rank_variables)
