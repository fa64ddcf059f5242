"""What the tests of resuming, rerunning, comparing, fetching, promoting and pruning share."""

import pytest

from trainflow.runs.steps import promote

COUNTS = """\
import os, sys

out, resumed = os.environ["TRAINFLOW_OUTPUT_DIR"], os.environ["TRAINFLOW_RESUME_FROM"]
steps, dies_at = map(int, sys.argv[1:3])
marks = open(resumed).read().split() if resumed else []
while len(marks) < steps and os.environ["RANK"] == "0":
    marks.append("old")
    if len(marks) == dies_at:
        sys.exit(3)
    with open(f"{out}/step-{len(marks)}", "w") as file:
        print(*marks, file=file)
    with open(f"{out}/diary.txt", "a") as file:
        print(marks[-1], file=file)
    print(f"step {len(marks)} loss {1 / len(marks)} tick {len(marks)}")
"""
"""Each checkpoint has one word for every step, which says which code made that step."""
COUNTING = {
    "program": COUNTS,
    "command": "python3 train.py {{ params.steps }} {{ params.dies_at }}",
    "params": {"steps": 4, "dies_at": 0},
    "checkpoints": {"pattern": "step-{step}"},
    "metrics": {"loss": {"pattern": r"step (?P<step>\d+) loss (\S+)", "goal": "min"}, "tick": r"tick (\d+)"},
    "recovery": {"restarts": 0},
}
SCORED = {
    "params": {"loss": 1.0},
    "command": "echo loss {{ params.loss }} | tee {{ output_dir }}/step-1",
    "checkpoints": {"pattern": "step-{step}"},
    "metrics": {"loss": {"pattern": r"loss (\S+)", "goal": "min"}},
    "promote": "loss",
}
S3_IN_THE_SOAK = pytest.mark.parametrize(
    "store", ["disk", pytest.param("s3", marks=[pytest.mark.services, pytest.mark.soak])], indirect=True
)


def edit_code(lab, name="model"):
    lab.write(f"code/{name}/train.py", COUNTS.replace("old", "new"))


def words_in(lab, save):
    return lab.run.store.read(save.path.removeprefix(f"{lab.run.store.base}/")).decode().split()


def contents_of(run):
    return {name: run.store.read(f"{run.path}/{name}") for name in run.store.sizes(run.path)}


def scored(lab, loss, name="model", **keys):
    """A run that has been offered for promotion."""
    lab.train(name, {"loss": loss}, **SCORED | keys)
    promote.promote(lab.run)
    return lab.run
