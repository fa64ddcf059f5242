"""The manual's examples and links are real."""

import re
import shutil

import pytest

from tests.beds import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(block, id=f"{page.stem}-{index}")
    for page in PAGES
    for index, block in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("text", EXAMPLES)
def test_every_yaml_example_is_a_valid_file(lab, text):
    shutil.copytree(REPOSITORY / "configs", lab.configs, dirs_exist_ok=True)
    if re.search(r"^type:", text, re.MULTILINE):
        lab.write("configs/clusters/example.yaml", text)
        assert lab.project.cluster("example").cluster.root
    else:
        lab.write("configs/models/example.yaml", text)
        assert all(config.model.command for config in lab.project.model("example").previews())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
