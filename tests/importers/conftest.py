from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from tests.lab import Lab
from trainflow.errors import ConfigError
from trainflow.importers import convert
from trainflow.runs import preflight
from trainflow.runs.attempts.plan import plan, rehearsal

SAMPLES = Path(__file__).with_name("samples")
CLUSTERS = {
    "slurm": {"type": "slurm", "root": "/runs"},
    "kubernetes": {"type": "kubernetes", "root": "/runs", "storage": {"persistentVolumeClaim": {"claimName": "ml"}}},
}


class Imported(NamedTuple):
    lab: Lab
    text: str
    notes: list[str]

    @property
    def keys(self):
        return yaml.safe_load(self.text)

    def note(self, words):
        """The one note that holds these words."""
        (found,) = (note for note in self.notes if words in note)
        return found

    def plan(self, cluster, **params):
        self.lab.cluster(CLUSTERS[cluster])
        return plan(rehearsal(self.lab.resolve(given={"cluster": "target", **params})))

    def pods(self, **params):
        objects = yaml.safe_load_all(self.plan("kubernetes", **params).files["job.yaml"])
        return [job["spec"]["template"] for job in objects if job["kind"] == "Job"]


@pytest.fixture
def imported(lab):
    """Imports text or bytes, saves the result as the lab's `model`, and validates it."""

    def run(content):
        (source := lab.folder / "source").write_bytes(content if isinstance(content, bytes) else content.encode())
        text, notes = convert(source)
        lab.write("configs/models/model.yaml", text.encode())
        for config in lab.project.model("model").previews():
            preflight.check(config)
        return Imported(lab, text, notes)

    return run


@pytest.fixture
def refusal(lab):
    def run(text):
        with pytest.raises(ConfigError) as caught:
            convert(lab.write("source", text.encode() if isinstance(text, str) else text))
        return str(caught.value)

    return run


@pytest.fixture
def sample():
    """The text of a sample, with one piece replaced."""

    def read(name, old="", new=""):
        text = (SAMPLES / name).read_text()
        assert old in text
        return text.replace(old, new, 1)

    return read
