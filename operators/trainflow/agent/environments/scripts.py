"""The shell scripts that install an environment and that activate it. Pure."""

from __future__ import annotations

import posixpath
import re
from shlex import join, quote

from trainflow.agent.environments.inputs import Inputs
from trainflow.agent.protocol.environments import Built, Recipe

_DESCRIBE = """\
import importlib.metadata as m, json, platform, sys
found = {d.metadata["Name"]: d.version for d in reversed(list(m.distributions())) if d.metadata["Name"]}
json.dump({"python": platform.python_version(), "packages": found, "installer": sys.argv[1]}, sys.stdout)
"""
# The pythons that uv fetches must be where the nodes see them. With several indexes it is to choose as pip does.
_DEFAULTS = """\
set -e
unset VIRTUAL_ENV PYTHONPATH PYTHONHOME
export UV_PYTHON_INSTALL_DIR=${UV_PYTHON_INSTALL_DIR:-${folder%/*}/pythons-$UID} UV_COMPILE_BYTECODE=1 NO_COLOR=1
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_NO_INPUT=1 PIP_USER=0
venv=$folder/venv installer=uv"""
_REQUIREMENTS = """\
if [[ $uv ]]; then
  "$uv" venv --no-project --python "$(command -v "$python" || echo "$python")" "$venv"
  UV_INDEX_STRATEGY=${UV_INDEX_STRATEGY:-unsafe-best-match} "$uv" pip install --python "$venv/bin/python" "$@"
else
  installer=pip
  "$python" -m venv $system "$venv"
  "$venv/bin/python" -m pip install --progress-bar off "$@"
fi"""
_PROJECT = """\
if [[ -z $uv ]]; then
  echo "There is no uv here, so pip fetches it."
  "$fallback" -m venv "$folder/uv"
  "$folder/uv/bin/python" -m pip install --progress-bar off uv
  uv=$folder/uv/bin/uv
fi
[[ $UV_FROZEN ]] && locked=
UV_PROJECT_ENVIRONMENT=$venv "$uv" sync $locked "$@"
rm -rf "$folder/uv\""""


def install(recipe: Recipe, inputs: Inputs, folder: str, constraints: str | None) -> str:
    """To be run in a copy of the code. It leaves `folder`/venv, and describes that in `folder`/description.json."""
    python = re.sub(r"^(?=[\d.]+$)", "python", recipe.python or recipe.default_python)
    settings = {"folder": folder, "python": python, "fallback": recipe.default_python}
    settings.update(system="--system-site-packages" * recipe.system_packages, locked="--locked" * bool(inputs.lock))
    if inputs.is_project:
        options = [f"--project={posixpath.dirname(recipe.file) or '.'}", *(f"--extra={name}" for name in recipe.extras)]
        options += [f"--python={python}"] if recipe.python else []
    else:
        options = [f"--requirement={recipe.file}", *([f"--constraint={constraints}"] if constraints else [])]
    # uv would install again what the system has.
    may_use_uv = inputs.is_project or (recipe.may_use_uv and not recipe.system_packages)
    return "\n".join(
        [
            *(f"{name}={quote(value)}" for name, value in settings.items()),
            f"set -- {join(options)}",
            "uv=$(command -v uv)" if may_use_uv else "uv=",
            _DEFAULTS,
            _PROJECT if inputs.is_project else _REQUIREMENTS,
            f'"$venv/bin/python" -I -c {quote(_DESCRIBE)} $installer > "$folder/description.json"',
        ]
    )


def activate(built: Built, code: str) -> str:
    """One line. `uv run` then uses the environment as it is."""
    venv = quote(built["path"])
    line = f'export VIRTUAL_ENV={venv} UV_PROJECT_ENVIRONMENT={venv} UV_NO_SYNC=1 PATH={venv}/bin:"$PATH"'
    if folders := ":".join(posixpath.normpath(posixpath.join(code, folder)) for folder in built["importable"]):
        line += f' PYTHONPATH={quote(folders)}"${{PYTHONPATH:+:$PYTHONPATH}}"'
    return f"{line}; unset PYTHONHOME"
