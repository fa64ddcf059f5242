"""Each real framework dies in the middle of a save, is resumed, and its stored result scores what the record says.

With TRAINFLOW_RECORD=1, what each left at its death is written to tests/artifacts/listings, which CI replays.
"""

import contextlib
import json
import os
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.beds import FRAMEWORKS, REPOSITORY, output_of
from trainflow.agent.checkpoints import inventory
from trainflow.runs.results.metrics import read_curves

pytestmark = pytest.mark.frameworks
PROGRAMS = Path(__file__).with_name("programs")
QUIET = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "TF_CPP_MIN_LOG_LEVEL": "3"}
ON_THE_CPU = {"ACCELERATE_USE_CPU": "true"}
UNDER_DEEPSPEED = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "2"}


class Case(NamedTuple):
    program: str
    dies_at_byte: int
    """Of a file of the sixth epoch's save. The weights take 16 KiB, and Adam's state twice that."""
    resumes_from: str
    newest: str
    result: str
    ranks: int = 1
    env: dict | None = None
    metric: dict | None = None


CASES = {
    "torch": Case("torch", 30_000, "epoch5_step500.pt", "epoch8_step200.pt", "best.pt", metric={"use": "best"}),
    "torch_distributed": Case("torch_distributed", 8000, "epoch_5", "epoch_8", "epoch_8", ranks=2),
    "transformers_weights": Case("transformers", 9000, "checkpoint-20", "checkpoint-32", ""),
    "transformers_optimizer": Case("transformers", 25_000, "checkpoint-20", "checkpoint-32", ""),
    "accelerate": Case("accelerate", 25_000, "epoch_5", "epoch_8", "epoch_8", 2, ON_THE_CPU),
    "accelerate_deepspeed": Case("accelerate", 25_000, "epoch_5", "epoch_8", "epoch_8", env=UNDER_DEEPSPEED),
    "accelerate_fsdp": Case(
        "accelerate", 20_000, "epoch_5", "epoch_8", "epoch_8", 2, ON_THE_CPU | {"FSDP_ON_THE_CPU": "1"}
    ),
    "lightning": Case(
        "lightning", 30_000, "version_0/checkpoints/*", "version_1/*/*", "version_0/*/epoch=2-step=12.ckpt"
    ),
    "deepspeed": Case("deepspeed", 22_000, "global_step20", "global_step32", "global_step32", ranks=2),
    "keras": Case(
        "keras", 30_000, "05-*.keras", "08-*", "best.keras", env={"KERAS_SUFFIX": ".keras"}, metric={"use": "best"}
    ),
    "keras_weights": Case(
        "keras", 30_000, "05-*.h5", "08-*", "best.*.h5", env={"KERAS_SUFFIX": ".weights.h5"}, metric={"use": "best"}
    ),
    "orbax": Case("orbax", 4000, "5", "8", "[23]"),
}


@contextlib.contextmanager
def recording(name, monkeypatch):
    """Keeps the first listing in which something is torn."""
    listings, recognise = [], inventory.recognise

    def noting(stamps, probed, *rest):
        found = recognise(stamps, probed, *rest)
        files = {path: [stamp.size, stamp.seconds, *probed.get(path, ())] for path, stamp in sorted(stamps.items())}
        listings.extend([files] * any(save.flaw or save.doubt for save in found))
        return found

    monkeypatch.setattr(inventory, "recognise", noting)
    yield
    if os.environ.get("TRAINFLOW_RECORD") and listings:
        lines = ",\n".join(f"{json.dumps(path)}: {json.dumps(facts)}" for path, facts in listings[0].items())
        (REPOSITORY / f"tests/artifacts/listings/{name}.json").write_text(f"{{\n{lines}\n}}\n")


@pytest.mark.parametrize("name", CASES)
def test_a_run_killed_while_saving_resumes_and_its_result_has_the_recorded_score(lab, monkeypatch, name):
    case = CASES[name]
    env = {**QUIET, "KERAS_BACKEND": "jax", "PATH": f"{FRAMEWORKS}:{os.environ['PATH']}", **(case.env or {})}
    last_words = "'epoch': '6'" if case.program == "transformers" else "epoch 6"
    command = (
        f'{FRAMEWORKS}/python die_while_saving.py "{last_words}" {case.dies_at_byte} with_{case.program}.py '
        "--output {{ output_dir }} {% if resume_from %}--resume {{ resume_from }}{% endif %}"
    )
    metric = {"pattern": r"(?:val_loss|'eval_loss':) (\S+)", "goal": "min", **(case.metric or {})}

    with recording(name, monkeypatch):
        record = lab.train(
            code=str(PROGRAMS),
            command=command,
            env=env,
            resources={"processes_per_node": case.ranks},
            checkpoints="auto",
            recovery={"in_place": not os.environ.get("TRAINFLOW_RECORD")},  # Only the controller's listings are seen.
            metrics={"val_loss": metric},
        )

    assert (record.state, record.error, record.warnings, record.left) == ("succeeded", None, [], {}), lab.output()
    died, resumed = record.attempts
    assert ("SIGXFSZ" in died.message, Path(resumed.resumed_from).match(case.resumes_from)) == (True, True)
    assert Path(record.checkpoint.path).match(case.newest), record.checkpoint.name
    assert record.result.name == case.result or Path(record.result.path).match(case.result), record.result.name
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    loading = [FRAMEWORKS / "python", PROGRAMS / f"with_{case.program}.py", "--score", record.result.path]
    printed = output_of(
        *loading, env=os.environ | env | (alone if case.program == "accelerate" else {}), cwd=lab.folder
    )
    assert float(printed.split()[-1]) == pytest.approx(record.metrics["val_loss"], abs=1e-5)
    curve = [value for _, value in read_curves(lab.run)["val_loss"]]
    assert min(curve) < curve[-1] / 10
    assert record.metrics["val_loss"] == pytest.approx(
        min(curve) if case.result != case.newest else curve[-1], rel=1e-3
    )
