"""pyproject.toml declares what the source imports."""

import ast
import sys
import tomllib
from importlib.metadata import distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.beds import REPOSITORY

# apache-airflow is made of these two, and fixes their versions.
PART_OF = {"apache-airflow-core": "apache-airflow", "apache-airflow-task-sdk": "apache-airflow"}


def declared():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["hf"]])
    return {canonicalize_name(requirement.name): requirement for requirement in requirements}


def imported_modules():
    for path in (REPOSITORY / "operators").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module


def packages_by_module():
    """By file and not by top-level name, since Airflow's providers all install into `airflow`."""
    found = {}
    for distribution in distributions():
        name = canonicalize_name(distribution.name)
        for file in (distribution.read_text("RECORD") or "").splitlines():
            module = file.partition(",")[0].removesuffix(".py").removesuffix("/__init__").replace("/", ".")
            found[module] = PART_OF.get(name, name)
    return found


def test_every_package_that_the_source_imports_is_declared():
    packages, own = packages_by_module(), {"trainflow", *sys.stdlib_module_names}
    needed = {packages.get(module, module) for module in imported_modules() if module.partition(".")[0] not in own}

    assert {"pydantic", "apache-airflow-providers-ssh"} <= needed
    assert needed - declared().keys() == set()


def test_every_declared_package_is_pinned_at_a_version_that_it_allows():
    lines = (REPOSITORY / "constraints.txt").read_text().split()
    pinned = {canonicalize_name(name): version for name, version in (line.split("==") for line in lines)}

    assert [name for name, wanted in declared().items() if pinned.get(name, "0") not in wanted.specifier] == []
