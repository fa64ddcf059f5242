"""The configuration of a rerun, which comes from the store and not from today's files."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from trainflow.errors import ConfigError
from trainflow.runs.again.earlier import refuse, snapshot_of, values_of
from trainflow.runs.state.run import Run
from trainflow.spec import hiding
from trainflow.spec.config import Config, RunStamp
from trainflow.spec.keys.params import bind
from trainflow.spec.loading.project import Project
from trainflow.spec.loading.snapshot import file_of, take_snapshot


def repeated(
    earlier: Run, given: Mapping[str, Any], project: Project, run_id: str
) -> tuple[Config, dict[str, Any] | None]:
    """Returns its snapshot too. It keeps the earlier run's date, which may choose the data."""
    before, snapshot = earlier.config, snapshot_of(earlier)
    values = values_of(earlier)
    bound = bind(before.model.params, {**before.params, **values, **given}, f"run {earlier.id}")
    if any(value != values.get(name, before.params.get(name)) for name, value in bound.items()) or "cluster" in given:
        if not snapshot:
            cure = f"rerun it unchanged, or use 'trainflow run {earlier.model}'"
            refuse(earlier, "change", f"the release that made it did not store the model's file; {cure}")
        assert snapshot
        file = file_of(snapshot, before, project, same_clusters="cluster" not in given)
        bound = {**snapshot["given"], **bound}
        config = file.resolve(bound, RunStamp(run_id, before.run.date))
        snapshot, document = take_snapshot(file, config, bound), config.model_dump(mode="json")
    else:
        config = before.on(before.clusters[0]) if before.clusters else before
        document = json.loads(config.model_dump_json().replace(earlier.id, run_id))
    if hiding.HIDDEN in json.dumps(document):
        document = _with_credentials(document, earlier, {**values, **given}, project)
    if config.store != earlier.store.address:
        _put_in_store(document, earlier.store.address.model_dump())
    return earlier.frozen(document), snapshot


def _with_credentials(document: dict[str, Any], earlier: Run, values: dict[str, Any], project: Project) -> Any:
    with contextlib.suppress(ConfigError):
        file = project.model(earlier.model)
        unknown = earlier.config.params.keys() - file.preview().params.keys()
        today = file.resolve({name: value for name, value in values.items() if name not in unknown})
        document = hiding.revealed(document, today.model_dump(mode="json"))
    if hiding.is_hidden_in(document, (*hiding.FOR_STAGING, *hiding.FOR_LAUNCHING)):
        cure = "put the address back in the model's file, or give it with -p"
        refuse(earlier, "rerun", f"it used an address with a credential, which is never stored; {cure}")
    return document


def _put_in_store(document: dict[str, Any], address: dict[str, Any]) -> None:
    """The store has been moved since, or is reached through another connection."""
    document["model"]["store"] = address
    for inner in (*document["stages"].values(), *document["others"].values()):
        _put_in_store(inner, address)
