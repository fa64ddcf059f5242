"""What the tests of moves share."""

from tests.beds import eventually
from trainflow.admin.move import ask_to_move
from trainflow.runs.state.run import Run

COUNTS = """\
import json, os, sys, time

out, resumed = os.environ["TRAINFLOW_OUTPUT_DIR"], os.environ["TRAINFLOW_RESUME_FROM"]
where, last = os.environ["WHERE"], int(os.environ.get("LAST", 10**6))
history = open(resumed).read().split() if resumed else []
while len(history) < last:
    history.append(where)
    with open(f"{out}/saving", "w") as file:
        print(*history, file=file)
    os.rename(f"{out}/saving", f"{out}/step-{len(history)}")
    with open(f"{out}/diary.txt", "a") as file:
        print(where, file=file)
    print(f"on {where} step {len(history)} loss {1 / len(history)}")
    if history.count(where) == int(os.environ.get("ENOUGH", 0)):
        sys.exit(int(os.environ.get("STATUS", 0)))
    if os.environ["TRAINFLOW_ATTEMPT"] == os.environ.get("LAST_ATTEMPT"):
        break
    time.sleep(0.3)
"""
"""Each checkpoint lists the cluster of every step so far.

It ends at the LAST step, after one step of the LAST_ATTEMPT, or with STATUS after ENOUGH steps on one cluster.
"""
KEYS = {"program": COUNTS, "checkpoints": {"pattern": "step-{step}"}, "recovery": {"grace": "1s"}}


def local(lab, name, **env):
    return named(lab, name, {"type": "local", "root": str(lab.folder / name)}, **env)


def named(lab, name, keys, connection=None, **env):
    return lab.cluster({**keys, "env": {"WHERE": name, **env}}, connection, name)


def move(lab, run, cluster, abandon=False):
    """As a person does, from another process. Returns what they are told."""
    return "\n".join(ask_to_move(Run.at(run.reference, lab.credentials), cluster, lab.project, abandon))


def history_of(record):
    with open(record.checkpoint.path) as file:
        return file.read().split()


def told(record):
    return [(attempt.cluster, attempt.cause) for attempt in record.attempts]


def await_record(run, condition, seconds=120):
    return eventually(lambda: condition(record := run.read()) and record, seconds, "the record to change")
