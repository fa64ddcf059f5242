"""Packs the agent's source: as a zipapp for jobs, and as a stream for `serve`, which writes nothing to disk."""

import functools
import io
import json
import zipfile
import zlib
from pathlib import Path

import trainflow.agent

_MAIN = "import sys\nfrom trainflow.agent.__main__ import main\nsys.exit(main(sys.argv[1:]))\n"

# Runs under whatever Python the cluster has, so it must get as far as saying that it is too old.
_BOOTSTRAP = """\
import sys
if sys.version_info < (3, 8):
    sys.exit("this is Python %%d.%%d" %% sys.version_info[:2])
import importlib.machinery, json, zlib
sources = json.loads(zlib.decompress(sys.stdin.buffer.read(%d)))
class Importer:
    def find_spec(self, name, *_):
        if name in sources:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
    def create_module(self, spec):
        pass
    def exec_module(self, module):
        exec(compile(sources[module.__name__], module.__name__, "exec"), vars(module))
sys.meta_path.insert(0, Importer())
importlib.import_module("trainflow.agent.serve.server").serve()
"""


def _sources() -> dict[str, str]:
    """By path. The agent keeps its own name on a cluster, inside a `trainflow` package that holds nothing else."""
    folder = Path(trainflow.agent.__file__).parent
    found = {str(path.relative_to(folder.parents[1])): path.read_text("utf-8") for path in sorted(folder.rglob("*.py"))}
    return {"trainflow/__init__.py": "", **found}


@functools.cache
def zipapp() -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in {"__main__.py": _MAIN, **_sources()}.items():
            archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


@functools.cache
def bootstrap() -> tuple[str, bytes]:
    """A program for `python -c` that any shell passes intact, and what to send to its standard input."""
    modules = {path[:-3].removesuffix("/__init__").replace("/", "."): text for path, text in _sources().items()}
    packed = zlib.compress(json.dumps(modules).encode(), 1)
    loader = (_BOOTSTRAP % len(packed)).encode()
    return f"import sys;exec(sys.stdin.buffer.read({len(loader)}))", loader + packed
