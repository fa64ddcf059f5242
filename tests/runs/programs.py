"""Small training programs that leave checkpoints."""

import textwrap

_START = """\
import json, os, shutil, sys, time, zipfile

def save(name, text):
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    with zipfile.ZipFile(name, "w") as archive:
        archive.writestr(zipfile.ZipInfo("data"), text)
    time.sleep(0.02)

attempt, resume_from, workdir = int(os.environ["TRAINFLOW_ATTEMPT"]), os.environ["TRAINFLOW_RESUME_FROM"], os.getcwd()
os.chdir(os.environ["TRAINFLOW_OUTPUT_DIR"])
"""


def saving(*names, then=""):
    """Writes each named file in output_dir as a whole zip that holds its name, in order, and then runs `then`."""
    return f"{_START}for name in {names}:\n    save(name, name)\n{textwrap.dedent(then)}\n"
