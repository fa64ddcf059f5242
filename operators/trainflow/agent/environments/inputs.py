"""Which files of the code decide what an environment holds, and the key that they give."""

from __future__ import annotations

import hashlib
import json
import posixpath
import re
import zipfile

from trainflow.agent.files import AgentError
from trainflow.agent.protocol.environments import Recipe

_INCLUDE = re.compile(r"^\s*(?:-[rc]|--requirement|--constraint)[ =]*(\S+)", re.MULTILINE)
_EDITABLE = re.compile(r"""^\s*(?:-e|--editable)[ =]*['"]?(?:file:)?([^\s'"\[#]+)""", re.MULTILINE)
_LOCAL = re.compile(
    r"""^\s*(?:-f|--find-links|[^\s#]+\s*@)?[ =]*['"]?(?:file:)?([^\s'"\[#-][^\s'"\[;]*)""", re.MULTILINE
)
_SOURCE = re.compile(r'\b(editable|directory|path|registry) = "([^"]+)"')
_DESCRIBES = re.compile(r"pyproject\.toml|setup\.(py|cfg)|uv\.(lock|toml)|\.python-version")
_LISTS = (".txt", ".in")
_RENAMES = re.compile(r"""package[_-]dir(?!\W*(""|'')|\s*=\s*=)""")
_COMPILED = (".c", ".cc", ".cpp", ".cu", ".pyx", ".rs", ".f90")


class Inputs:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.lock: str | None = None
        self._paths: set[str] = set()
        self._editable: set[str] = set()
        with zipfile.ZipFile(recipe.archive) as self._code:
            self.names = self._code.namelist()
            if recipe.file not in self.names:
                raise AgentError(f"'{recipe.file}' is not in the code package; check 'code' and 'environment'")
            (self._read_project if self.is_project else self._read_requirements)(recipe.file)
            editable = self._under(self._editable)
            described = [name for name in editable if _DESCRIBES.fullmatch(posixpath.basename(name))]
            said = "\n".join(self._text(name) for name in described if not name.endswith(".lock"))
            described += [
                name
                for name in editable
                if name.endswith(_LISTS) and ("req" in name or posixpath.basename(name) in said)
            ]
            self.needs_source = any(name.endswith(_COMPILED) for name in editable) or bool(_RENAMES.search(said))
            """An editable package is compiled or renamed, so it cannot be imported from each run's own code."""
            names = {*self._under(self._paths), *(editable if self.needs_source else described)}
            self._hashes = {name: hashlib.sha256(self._code.read(name)).hexdigest() for name in names}

    @property
    def is_project(self) -> bool:
        return posixpath.basename(self._recipe.file) == "pyproject.toml"

    @property
    def importable(self) -> list[str]:
        folders = sorted(folder for folder in self._editable if self._under({folder}) and not self.needs_source)
        return [*(src for src in (f"{folder}/src" for folder in folders) if self._under({src})), *folders]

    def key(self, user: int) -> str:
        """Users who share a root do not run each other's packages."""
        steering = {name: value for name, value in self._recipe.env.items() if name.startswith(("PIP_", "UV_"))}
        recipe = self._recipe._replace(archive="", env=steering, container=None, activate_after=0)
        return hashlib.sha256(json.dumps([recipe, self._hashes, user], sort_keys=True).encode()).hexdigest()[:24]

    def _under(self, paths: set[str]) -> list[str]:
        tops = tuple("" if path == "." else f"{path}/" for path in map(posixpath.normpath, paths))
        return [name for name in self.names if f"{name}/".startswith(tops) and not name.endswith("/")]

    def _read_requirements(self, name: str) -> None:
        if name in self._paths or name not in self.names:
            return
        self._paths.add(name)
        text = self._text(name)
        self._editable.update(_EDITABLE.findall(text))
        # A bare word is a package's name, even if the code has such a folder.
        self._paths.update(path for path in _LOCAL.findall(text) if re.search(r"^\.|/|\.(whl|zip|gz)$", path))
        self._paths.update(re.findall(r"^\s*(?:-f|--find-links)[ =]*(\S+)", text, re.MULTILINE))
        if "\0" in text:  # UTF-16, which the installers read. It may name any file.
            self._paths.add(".")
        for included in _INCLUDE.findall(text):
            self._read_requirements(_beside(name, included))

    def _read_project(self, name: str) -> None:
        if not re.search(r"^\s*\[(project|tool\.uv\.workspace|dependency-groups)\b", self._text(name), re.MULTILINE):
            cure = "name a requirements file, such as 'poetry export' writes"
            raise AgentError(f"{name} has no [project] table, so uv would install nothing; {cure}")
        self.lock = self._find_lock()
        top = self.lock or name
        own = ("pyproject.toml", "uv.lock", "uv.toml", ".python-version")
        self._paths.update(_beside(file, each) for file in (name, top) for each in own)
        for kind, path in [*_SOURCE.findall(self._text(top)), *([] if self.lock else [("editable", ".")])]:
            (self._editable if kind == "editable" else self._paths).add(_beside(top, path))

    def _find_lock(self) -> str | None:
        """Beside the project, or at the top of its workspace."""
        folders = self._recipe.file.split("/")[:-1]
        for depth in range(len(folders), -1, -1):
            lock, project = ("/".join([*folders[:depth], name]) for name in ("uv.lock", "pyproject.toml"))
            if lock in self.names and (project == self._recipe.file or "uv.workspace" in self._text(project)):
                return lock
        return None

    def _text(self, name: str) -> str:
        return self._code.read(name).decode("utf-8-sig", "replace") if name in self.names else ""


def _beside(name: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(name), path))
