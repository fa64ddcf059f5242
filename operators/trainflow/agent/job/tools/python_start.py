"""Has a program's Python run a launcher's source as it starts, with no change to the program."""

from __future__ import annotations

import os
from typing import Mapping

from trainflow.agent import files

# Python imports only the first sitecustomize that it finds, and the environment may have one of its own.
_RUN_THE_NEXT = """
import importlib.machinery, importlib.util, os, sys
others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
found = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
if found:
    found.loader.exec_module(importlib.util.module_from_spec(found))
"""


def install(source: str, folder: str, env: Mapping[str, str]) -> str:
    """Returns the PYTHONPATH with which it is found."""
    files.write(os.path.join(folder, "sitecustomize.py"), (source + _RUN_THE_NEXT).encode())
    return os.pathsep.join(filter(None, (folder, env.get("PYTHONPATH"))))
