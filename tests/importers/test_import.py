"""What holds for every kind of file."""

import re

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.beds import REPOSITORY
from trainflow.importers.writing import write_model
from trainflow.spec.document import parse

SAMPLES = ["speech.sbatch", "segmenter.yaml", "tagger.yml", "recogniser.yaml", "ranker.yaml"]


def test_the_command_prints_a_model_that_validates_and_keeps_notes_off_standard_output(lab, sample):
    for name in SAMPLES:
        done = lab.cli("import", lab.write("file.txt", sample(name)).name)
        lab.write(f"configs/models/{name.partition('.')[0]}.yaml", done.stdout)
        assert done.stderr.startswith("file.txt: line ")

    assert lab.cli("validate").stdout.startswith("5 models")


def test_the_original_workloads_and_public_samples_import_and_validate(imported, reference):
    workloads = reference / "workloads"
    files = [*workloads.glob("*.sbatch"), *workloads.glob("*.yaml"), *sorted(reference.glob("samples/ffdl/*.yml"))]
    horovod, oneflow, *manifests = (imported(file.read_bytes()) for file in files)

    assert horovod.keys["resources"]["accelerators"] == "dcu:4"
    assert list(oneflow.keys["params"]) == ["image", "nfs_ip"]
    assert oneflow.note("is on no volume")
    assert [manifest.keys.get("launcher") for manifest in manifests] == ["mpi", None, None]


@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_saved_on_windows_gives_the_same_model(imported, sample, name):
    assert imported(sample(name).replace("\n", "\r\n").encode("utf-8-sig")) == imported(sample(name))


@pytest.mark.parametrize("text", ["", "just words\n", "- a\n- list\n", "kind: Deployment\nspec: {}\n"])
def test_any_other_file_is_refused_with_the_kinds_that_are_read(refusal, text):
    assert re.match(r"source:1: .*sbatch.*PyTorchJob.*DistributeTrain.*FfDL.*SkyPilot", refusal(text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#!/bin/sh\ntrue\n".encode("utf-16"), "source:1: this is not UTF-8 text; save the file as UTF-8"),
        (b"\xef\xbb\xbf#!/bin/sh\n\xe9\n", "source:2: this is not UTF-8 text; save the file as UTF-8"),
        ("#!/bin/sh\ntrue\n\x1a", "source:3: this is a DOS end-of-file mark"),
        ("#!/bin/sh\n\0\1", "source:2: this is not plain text"),
        ("\n```bash\n#!/bin/sh\n#SBATCH -N 2\ntrue\n```\n", "source:2: this is a Markdown fence"),
        ("#!/bin/sh\n\x1b[32m#SBATCH -N 2\x1b[0m\ntrue\n", "source:2: a colour code"),
        ("apiVersion: v1\nkind: distributetrain\n", "source:2: cannot import kind 'distributetrain'"),
    ],
)
def test_a_file_that_was_mangled_on_its_way_is_refused_with_the_cause(refusal, text, message):
    assert refusal(text).startswith(message)


WORDS = st.sampled_from(
    ["no", "null", "~", "1e3", "010", "1:30", "<<", "a: b", " #", "\n", "\t", " ", "x" * 60, "-", ":"]
)
TEXT = st.lists(WORDS | st.text(st.characters(codec="utf-8"), max_size=3), max_size=6).map("".join)
KEYS = st.sampled_from(["a", "on", "a.b/c", "a b:", "1"])
VALUES = st.recursive(
    TEXT | st.integers() | st.booleans(), lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner)
)


@given(VALUES)
def test_whatever_is_written_reads_back_the_same(value):
    keys = {"env": {"value": value}, "command": "after"}
    text = write_model("heading", keys, {"env.value": "a comment"})

    assert yaml.safe_load(text) == keys
    assert parse(text.encode(), REPOSITORY, [])[0]["command"] == "after"


def test_the_manuals_example_is_what_the_command_prints(imported):
    manual = (REPOSITORY / "docs/importing.md").read_text()
    script, model = re.findall(r"```(?:bash\n(?=#!)|yaml\n)(.*?)```", manual, re.DOTALL)

    assert imported(script).text.replace("from source", "from speech.sbatch") == model
