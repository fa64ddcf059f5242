"""The policy and checkpoint recognition run from the agent's zipapp, under the oldest Python that it supports."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

from trainflow.transport.bundle import zipapp

LISTINGS = sorted((Path(__file__).parents[1] / "artifacts/listings").glob("*.json"))
OTHER_LAYOUTS = """
iter_0000010/mp_rank_00/model_optim_rng.pt latest_checkpointed_iteration.txt
model.ckpt-5.index model.ckpt-5.data-00000-of-00001 net-1_20.ckpt best.pt G_300.pth D_300.pth G_200.pth D_200.pth
own-3/state.bin export/config.json export/model.safetensors last.ckpt/weights/x.distcp last.ckpt/context/io.json
"""
PROGRAM = """
import importlib, json, sys, zipfile
sys.path.insert(0, sys.argv[1])
for name in zipfile.ZipFile(sys.argv[1]).namelist()[1:]:
    importlib.import_module(name[:-3].replace("/__init__", "").replace("/", "."))
from trainflow.agent.checkpoints.formats import Wanted, recognise
from trainflow.agent.observations import Exit, Observed, Outcome, ResumePoint
from trainflow.agent.policy import Rules, decide
from trainflow.agent.protocol.replies import Probe, Stamp

for files in json.load(sys.stdin):
    stamps = {path: Stamp(facts[0], 0, 0, 0, 1, facts[1]) for path, facts in files.items()}
    probed = {path: Probe(*facts[2:]) for path, facts in files.items()}
    saves = recognise(stamps, probed, Wanted(), 2) + recognise(stamps, probed, Wanted(pattern="own-{step}"), 2)
    points = [ResumePoint(save.path, save.path, 1, save.step) for save in saves if not save.flaw]
    observed = Observed(failures=[Exit("rank-0", "rank 0", 0, "n1", 0, 1, 0)], resume_points=points)
    verdict = decide(observed, [Outcome(1)], Rules(3, 100)).outcome.verdict
    print(json.dumps([verdict, sorted([save.path, save.format, save.role, save.flaw or ""] for save in saves)]))
"""


def test_every_module_imports_and_saves_are_judged_as_under_this_python(tmp_path, oldest_python):
    (tmp_path / "agent.pyz").write_bytes(zipapp())
    listings = [json.loads(path.read_text()) for path in LISTINGS]
    listings.append({name: [100, second] for second, name in enumerate(OTHER_LAYOUTS.split())})

    def judged_by(python):
        argv = [python, "-I", "-S", "-c", PROGRAM, tmp_path / "agent.pyz"]
        done = subprocess.run(argv, input=json.dumps(listings), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()]

    old = judged_by(oldest_python)
    assert old == judged_by(sys.executable)
    assert len(old) == len(listings) and all(saves for _, saves in old)
    assert old[-1][0] == "relaunch"


def test_a_thread_never_gets_a_module_that_another_is_still_importing(tmp_path, oldest_python):
    (agent := tmp_path / "agent.pyz").write_bytes(zipapp())
    with zipfile.ZipFile(agent, "a") as archive:
        archive.writestr("trainflow/agent/slow.py", "import __main__, time\n__main__.begun.set(); time.sleep(1); X = 1")
    program = """
import sys, threading
sys.path.insert(0, sys.argv[1])
begun = threading.Event()
threading.Thread(target=__import__, args=["trainflow.agent.slow"]).start()
begun.wait()
from trainflow.agent.slow import X
"""
    done = subprocess.run([oldest_python, "-I", "-S", "-c", program, agent], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
