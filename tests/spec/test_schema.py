"""The JSON Schemas that editors use."""

import json

import jsonschema
import pytest

from trainflow.plugins import LAUNCHERS
from trainflow.spec.schema import json_schema

PLUGIN = '''
from trainflow.spec.keys.launcher import Launcher

class Dask(Launcher):
    dashboard: bool = False
    """Start Dask's dashboard."""
    program: dict[str, str] | None = None
    """Dask's programs, by role."""
'''
ENTRY_POINTS = """
[trainflow.launchers]
dask = extra:Dask
[trainflow.backends]
pbs = extra:Pbs
[trainflow.checkpoint_formats]
paddle = extra:paddle
"""


def keys_in(schema):
    """Every key that the schema declares, at any depth, with its own schema."""
    if isinstance(schema, dict):
        yield from schema.get("properties", {}).items()
        schema = list(schema.values())
    if isinstance(schema, list):
        for part in schema:
            yield from keys_in(part)


def accepts(schema, **keys):
    return jsonschema.Draft202012Validator(schema).is_valid(keys)


@pytest.mark.parametrize(
    ("kind", "some"),
    [("model", {"extends", "overrides", "minimum", "rank_dir", "grace"}), ("cluster", {"extends", "options", "binds"})],
)
def test_every_key_has_a_description_where_an_editor_looks_for_it(kind, some):
    keys = list(keys_in(json_schema(kind)))

    assert some <= {name for name, _ in keys}
    assert [name for name, key in keys if not key.get("description")] == []


def test_the_keys_of_every_launcher_are_offered():
    offered = dict(keys_in(json_schema("model")["$defs"]["Launcher"]))

    assert offered.keys() == {key for name in LAUNCHERS for key in LAUNCHERS[name].model_fields}


@pytest.mark.parametrize(
    ("kind", "right", "wrong"),
    [
        ("model", {"launcher": "mpi"}, {"launcher": "mpii"}),
        ("model", {"launcher": {"type": "mpi", "args": ["-x"]}}, {"launcher": {"type": "mpi", "arg": ["-x"]}}),
        ("model", {"launcher": {"worker_resources": {"memory": "1G"}}}, {"launcher": {"worker_resources": {"x": 1}}}),
        ("model", {"checkpoints": {"format": "orbax"}}, {"checkpoints": {"format": "orbacks"}}),
        ("model", {"overrides": {"hpc": {"checkpoints": "auto"}}}, {"overrides": {"hpc": {"checkpoints": "car"}}}),
        ("cluster", {"type": "slurm"}, {"type": "k8s"}),
    ],
)
def test_a_misspelled_choice_or_key_does_not_fit(kind, right, wrong):
    schema = json_schema(kind)

    assert accepts(schema, **right)
    assert not accepts(schema, **wrong)


def test_a_plugins_choices_and_keys_are_offered(lab, monkeypatch):
    lab.write("site/extra.py", PLUGIN)
    lab.write("site/extra-1.dist-info/METADATA", "Name: extra\nVersion: 1\n")
    lab.write("site/extra-1.dist-info/entry_points.txt", ENTRY_POINTS)
    monkeypatch.setenv("PYTHONPATH", str(lab.folder / "site"), prepend=":")
    model, cluster = (json.loads(lab.cli("schema", kind).stdout) for kind in ("model", "cluster"))

    assert accepts(
        model, launcher={"type": "dask", "dashboard": True, "program": {"head": "dask"}}, checkpoints="paddle"
    )
    assert accepts(model, launcher={"type": "mpi", "program": "mpirun.mpich"})
    assert accepts(cluster, type="pbs")
    assert dict(keys_in(model))["dashboard"]["description"] == "Start Dask's dashboard."
