"""Reading 200,000 scalars from an event file, and then 1,000 more, beside TensorBoard's own reader."""

import shutil
import tempfile
from pathlib import Path

from benchmarks.measure import compare, timed
from tests.beds import FRAMEWORKS, output_of
from trainflow.agent.serve.metrics import read

WRITE = """
import sys
from torch.utils.tensorboard import SummaryWriter
with SummaryWriter(sys.argv[1], max_queue=10_000) as writer:
    for count in range(201_000):
        writer.add_scalar(f"loss_{count % 10}", 1 / (count + 1), count // 10)
"""
PEER = """
import sys, time
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
reader, started = EventAccumulator(sys.argv[1], {"scalars": 2000}), time.perf_counter()
reader.Reload()
print(time.perf_counter() - started)
"""


def main():
    with tempfile.TemporaryDirectory() as folder:
        run, whole = Path(folder, "run"), Path(folder, "whole")
        output_of(FRAMEWORKS / "python", "-c", WRITE, whole)
        (file,) = whole.iterdir()
        data = file.read_bytes()

        def ours(*ends):
            shutil.rmtree(run, ignore_errors=True)
            (run / "output").mkdir(parents=True)
            (run / "run.json").touch()
            for end in ends:
                (run / "output" / file.name).write_bytes(data[:end])
                seconds = timed(lambda: read(str(run), {}, [], {}, None))
            return seconds

        def tensorboard():
            return float(output_of(FRAMEWORKS / "python", "-c", PEER, whole))

        compare("The first reading", lambda: ours(None), tensorboard)
        compare("A refresh", lambda: ours(len(data) * 200 // 201, None), tensorboard)
