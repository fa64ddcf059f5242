"""A configs folder: finds model and cluster files, and follows `extends`."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trainflow.errors import ConfigError, suggest
from trainflow.spec import document
from trainflow.spec.config import Config, RunStamp, default_store, home
from trainflow.spec.document import Place, Table, locate, merge
from trainflow.spec.keys.cluster import Cluster
from trainflow.spec.keys.dotted import leaves
from trainflow.spec.keys.params import RESERVED, Param, bind, is_group
from trainflow.spec.keys.results import StoreAddress
from trainflow.spec.loading.resolve import ClusterFile, Resolver
from trainflow.spec.loading.validation import Problem, validate

MODEL_NAME = re.compile(r"[^\W_][\w.-]{0,199}")
_SUFFIXES = (".yaml", ".yml")
_NOT_PER_CLUSTER = ("extends", "overrides", "cluster", "params", "schedule", "store", "airflow")


class Project:
    def __init__(self, configs: str | os.PathLike[str] | None = None, clusters: Iterable[ClusterFile] = ()) -> None:
        """`clusters` stand in for the files of their names."""
        self.folder = Path(os.path.abspath(configs or os.environ.get("TRAINFLOW_CONFIGS") or "configs"))
        self._clusters = {cluster.name: cluster for cluster in clusters}

    @cached_property
    def model_names(self) -> list[str]:
        return self._names("models")

    @cached_property
    def cluster_names(self) -> list[str]:
        return sorted({"local", *self._clusters, *self._names("clusters")})

    def has_model(self, name: str) -> bool:
        return bool(self._files("models", name))

    def model(self, name: str) -> "ModelFile":
        if not self.has_model(name):
            models = self.folder / "models"
            if not models.is_dir():
                cure = "run 'trainflow init', or set TRAINFLOW_CONFIGS"
                raise ConfigError(f"{Place(self.folder)} has no models folder; {cure}")
            raise ConfigError(f"no model '{name}' in {Place(models)}; {suggest(name, self.model_names)}")
        path = self._file("models", name)
        problems: list[str] = []
        if not MODEL_NAME.fullmatch(name):
            rule = "a model's name may hold letters, digits, '_', '.' and '-'"
            problems.append(f"{Place(path)}: {rule}; rename the file")
        return ModelFile(self, name, path, _load(path, problems), tuple(problems))

    def cluster(self, name: str, asked_at: object = None) -> ClusterFile:
        if name not in self._clusters:
            if name not in self.cluster_names:
                where = f"{asked_at}: " if asked_at else ""
                folder = Place(self.folder / "clusters")
                raise ConfigError(f"{where}no cluster '{name}' in {folder}; {suggest(name, self.cluster_names)}")
            self._clusters[name] = self._read_cluster(name)
        return self._clusters[name]

    def store_of(self, model: str) -> StoreAddress | None:
        """A model's store, or None if it has no file. A mistake elsewhere in the file does not hide its runs."""
        try:
            return self.model(model).store()
        except ConfigError:
            if not (written := self.salvage(model)).get("store"):
                return None
            return ModelFile(self, model, self._files("models", model)[0], written, ()).store()

    def unknown_models_followed(self, config: Config) -> Iterator[str]:
        """Not an error, since such a model may be in another configs folder of the same Airflow."""
        sweep = config.model.sweep
        for key, schedule in (("schedule", config.model.schedule), ("sweep", sweep.schedule if sweep else None)):
            for name in schedule.assets if schedule else ():
                if "://" not in name and not self.has_model(name):
                    cure = suggest(name, self.model_names)
                    yield f"{config.where(key)}: there is no model '{name}' here, so it may never start this; {cure}"

    def models_on(self, cluster: str) -> list[Config]:
        """The previews of those that name the cluster, or else of all that can run there."""
        configs, named = [], []
        for name in self.model_names:
            with contextlib.suppress(ConfigError):
                configs.append((file := self.model(name)).preview({"cluster": cluster}))
                named += [config for config in file.previews()[::-1] if config.model.cluster == cluster][:1]
        return named or configs

    def stores(self) -> list[StoreAddress]:
        return list(dict.fromkeys([default_store(), *filter(None, map(self.store_of, self.model_names))]))

    def salvage(self, name: str) -> Table:
        """Those top-level keys of a model's file that are readable on their own, though the whole is not."""
        return next(map(_salvage, self._files("models", name)), Table())

    def _read_cluster(self, name: str) -> ClusterFile:
        messages: list[str] = []
        path = self._file("clusters", name) if self._files("clusters", name) else None
        written = _load(path, messages) if path else {"type": "local"}
        if written.get("type") == "local":
            written = merge({"root": str(home() / "clusters" / name), "python": sys.executable}, written)
            written["root"] = os.path.expanduser(str(written["root"]))
        problems: list[Problem] = []
        cluster = validate(Cluster, written, problems)
        messages += [f"{locate(written, key, Place(path or self.folder, 1))}: {message}" for key, message in problems]
        if messages or not cluster:
            raise ConfigError(*messages)
        return ClusterFile(name, cluster, written)

    def _names(self, kind: str) -> list[str]:
        entries = os.listdir(self.folder / kind) if (self.folder / kind).is_dir() else []
        stems = {stem for stem, suffix in map(os.path.splitext, entries) if suffix in _SUFFIXES}
        return sorted(stem for stem in stems if stem[0] not in "_.")

    def _files(self, kind: str, name: str) -> list[Path]:
        if name.startswith(("_", ".")) or "/" in name:
            return []
        return list(filter(os.path.lexists, (self.folder / kind / (name + suffix) for suffix in _SUFFIXES)))

    def _file(self, kind: str, name: str) -> Path:
        first, *others = self._files(kind, name)
        if others:
            raise ConfigError(f"{Place(others[0])}: {first.name} has the same name; keep one")
        return first


@dataclass(frozen=True)
class ModelFile:
    project: Project
    name: str
    path: Path
    document: Table
    problems: tuple[str, ...]

    def resolve(self, given: Mapping[str, Any], run: RunStamp | None = None) -> Config:
        """The configuration of a run with the given params."""
        values = self.bind(given)
        return self._resolver(values, run).resolve_on(self._clusters(values), self._declaring(self.declared))

    @property
    def declared(self) -> dict[str, Param]:
        return self._params([])

    def bind(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Every param's value, and each of the reserved ones that was given."""
        problems = [*self.problems, *self._override_problems()]
        params = self._params(problems)
        if problems:
            self.preview(given)  # Raises with these problems and all the others.
        return bind(params, given, str(Place(self.path)))

    def preview(self, given: Mapping[str, Any] | None = None) -> Config:
        """Like `resolve`, for the first cluster, with example values for required params that were not given."""
        problems = [*self.problems, *self._override_problems()]
        params = self._params(problems)
        given = given or {}
        named = {*given, *(name for name, _, _ in leaves(given))}
        guessed = {name: param.example(name) for name, param in params.items() if param.required and name not in named}
        try:
            resolver = self._resolver(bind(params, {**guessed, **given}, str(Place(self.path))), None)
        except ConfigError as error:
            # The rest of the file can still be checked, against a dummy cluster that accepts any model.
            problems += error.problems
            anywhere = ClusterFile("local", Cluster(type="slurm", root="/"), {})
            examples = {name: param.example(name) for name, param in params.items()}
            resolver = Resolver(self.name, Place(self.path, 1), anywhere, RunStamp.new(self.name), examples)
        resolver.guessed = guessed
        resolver.has_cluster = "cluster" in {*given, *self.document}
        return resolver.resolve(self._declaring(params), problems)

    def previews(self) -> list[Config]:
        """The model on each of its own clusters and on each that it has overrides for."""
        named = (self.document.get(key) for key in ("cluster", "overrides"))
        names = dict.fromkeys(str(name) for each in named if isinstance(each, list | dict) for name in each)
        others = [name for name in names if name in self.project.cluster_names]
        configs: list[Config] = []
        problems: list[str] = []
        for given in ({}, *({"cluster": name} for name in others)):
            try:
                configs.append(self.preview(given))
            except ConfigError as error:
                problems += error.problems
        if problems:
            raise ConfigError(*problems)
        return configs

    def store(self) -> StoreAddress:
        address = validate(StoreAddress, self.document["store"], []) if self.document.get("store") else None
        if not address or "://" in address.url:
            return address or default_store()
        folder = self._place("store", "url").file.parent / os.path.expanduser(address.url)
        return address.model_copy(update={"url": os.path.normpath(folder)})

    def _declaring(self, params: Mapping[str, Param]) -> Any:
        """The document, with its params read and under their dotted names."""
        return merge(merge(self.document, {"params": None}), {"params": params})

    def _place(self, *path: str | int) -> Place:
        return locate(self.document, path, Place(self.path, 1))

    def _resolver(self, values: Mapping[str, Any], run: RunStamp | None) -> Resolver:
        clusters, stamp = self._clusters(values), run or RunStamp.new(self.name)
        names = tuple(cluster.name for cluster in clusters)
        return Resolver(self.name, Place(self.path, 1), clusters[0], stamp, values, clusters=names)

    def _clusters(self, values: Mapping[str, Any]) -> list[ClusterFile]:
        """In order of preference. A run's param separates them with commas."""
        written = self.document.get("cluster")
        if given := values.get("cluster"):
            names = [given] if given in self.project.cluster_names else [name.strip() for name in given.split(",")]
            return [self.project.cluster(name) for name in dict.fromkeys(names)]
        if not isinstance(written, list):
            return [self.project.cluster(str(written or "local"), self._place("cluster"))]
        if not written or len(set(map(str, written))) < len(written):
            raise ConfigError(
                f"{self._place('cluster')}: cluster: list one or more, each once, the preferred one first"
            )
        return [self.project.cluster(str(name), self._place("cluster", index)) for index, name in enumerate(written)]

    def _params(self, messages: list[str]) -> dict[str, Param]:
        written = self.document.get("params") or {}
        if not isinstance(written, dict):
            messages.append(f"{self._place('params')}: params: expected 'name: default' pairs")
            return {}
        params = {}
        for name, keys, value in leaves(written, lambda _, inner: is_group(inner)):
            if name in RESERVED or name in params:
                problem = f"'{name}' is declared twice" if name in params else f"every form already offers '{name}'"
                messages.append(f"{self._place('params', *keys)}: {problem}; remove or rename it")
                continue
            problems: list[Problem] = []
            is_optional = value is None and len(keys) > 1  # As Hydra means null. At the top it means required.
            params[name] = validate(Param, {"type": "any"} if is_optional else value, problems) or Param()
            messages += [f"{self._place('params', *keys, *path)}: params.{name}: {text}" for path, text in problems]
        return params

    def _override_problems(self) -> Iterator[str]:
        overrides = self.document.get("overrides") or {}
        if not isinstance(overrides, dict) or not all(isinstance(keys, dict | None) for keys in overrides.values()):
            place = self._place("overrides")
            raise ConfigError(f"{place}: overrides: expected cluster names, each with the keys that differ")
        for name, keys in overrides.items():
            if name not in self.project.cluster_names:
                cure = suggest(name, self.project.cluster_names)
                yield f"{self._place('overrides', name)}: overrides: no cluster '{name}'; {cure}"
            for key in [key for key in keys or {} if key in _NOT_PER_CLUSTER]:
                place = self._place("overrides", name, key)
                yield f"{place}: '{key}' cannot differ by cluster; move it out of 'overrides'"


def _load(path: Path, problems: list[str], children: tuple[Path, ...] = ()) -> Table:
    written = document.load(path, problems)
    if (base := written.pop("extends", None)) is None:
        return written
    place = written.places["extends"]
    if not isinstance(base, str):
        raise ConfigError(*problems, f"{place}: extends: name one file")
    parent = Path(os.path.normpath(path.parent / base))
    chain = (*children, path.resolve())
    if not parent.is_file():
        cure = suggest(base, (other.name for other in path.parent.glob("*.y*ml") if other != path))
        raise ConfigError(*problems, f"{place}: extends: no file {Place(parent)}; {cure}")
    if parent.resolve() in chain or len(chain) > document.MAX_DEPTH:
        loop = " -> ".join(file.name for file in (*chain, parent))
        raise ConfigError(*problems, f"{place}: extends: this never ends ({loop}); remove one link")
    merged: Table = merge(_load(parent, problems, chain), written)
    return merged


def _salvage(path: Path, depth: int = 10) -> Table:
    found = Table()
    with contextlib.suppress(ConfigError):
        for block in re.split(r"(?m)^(?=\w+ *:)", document.read_text(path), maxsplit=100):
            with contextlib.suppress(ConfigError):
                for table in (each for each in document.parse(block.encode(), path, []) if isinstance(each, Table)):
                    found = merge(found, table)
    base = found.get("extends")
    return merge(_salvage(path.parent / base, depth - 1), found) if isinstance(base, str) and depth else found
