"""The five shipped workloads as a fresh checkout has them, and the files that their manual page shows."""

import re

import pytest

from tests.beds import REPOSITORY
from tests.workloads.parity import EXPECTED
from trainflow.errors import ConfigError
from trainflow.runs import preflight
from trainflow.spec.loading.project import Project


@pytest.mark.parametrize("name", EXPECTED)
def test_a_workload_validates_is_not_scheduled_and_first_says_what_it_needs(lab, name):
    file = Project(REPOSITORY / "configs").model(name)
    preflight.check(config := file.preview())

    assert config.model.schedule is None
    assert "Needs your" in config.model.description
    with pytest.raises(ConfigError) as refusal:
        file.resolve({})
    assert all(re.search(r"param '\w+' is required \(.{20,}\)", problem) for problem in refusal.value.problems)


def test_the_model_file_in_the_manual_is_valid(lab):
    text, *_ = re.findall(r"```yaml\n(.*?)```", (REPOSITORY / "docs/workloads.md").read_text(), re.DOTALL)
    lab.cluster({"type": "ssh", "hosts": ["n1", "n2"], "root": "/scratch"}, name="lab")
    lab.write("configs/models/model.yaml", text)

    preflight.check(config := lab.project.model("model").preview())

    assert config.model.world_size == 16
