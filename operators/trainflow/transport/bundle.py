"""Packs the agent for its journey: as a zipapp for jobs, and as a stream for `serve`, which touches no disk."""

import functools
import io
import json
import zipfile
import zlib
from pathlib import Path

import trainflow.agent

_PACKAGE = "trainflow_agent"
_MAIN = f"import sys\nfrom {_PACKAGE}.__main__ import main\nsys.exit(main(sys.argv[1:]))\n"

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
            return importlib.machinery.ModuleSpec(name, self, is_package="." not in name)
    def create_module(self, spec):
        pass
    def exec_module(self, module):
        exec(compile(sources[module.__name__], module.__name__, "exec"), vars(module))
sys.meta_path.insert(0, Importer())
importlib.import_module("%s.server").serve()
"""


def _sources() -> dict[str, str]:
    return {path.stem: path.read_text("utf-8") for path in sorted(Path(trainflow.agent.__file__).parent.glob("*.py"))}


@functools.cache
def zipapp() -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in {"__main__": _MAIN, **{f"{_PACKAGE}/{k}": v for k, v in _sources().items()}}.items():
            archive.writestr(zipfile.ZipInfo(f"{name}.py"), text, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


@functools.cache
def bootstrap() -> tuple[str, bytes]:
    """A program for `python -c` that any shell passes intact, and what to send to its standard input."""
    modules = {f"{_PACKAGE}.{name}".removesuffix(".__init__"): text for name, text in _sources().items()}
    packed = zlib.compress(json.dumps(modules).encode(), 1)
    loader = (_BOOTSTRAP % (len(packed), _PACKAGE)).encode()
    return f"import sys;exec(sys.stdin.buffer.read({len(loader)}))", loader + packed
