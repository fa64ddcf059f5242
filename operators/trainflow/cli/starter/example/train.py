"""Fits y = slope * x + offset. Replace it with your own program: it need know nothing of trainflow."""

import argparse
import csv
import json
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--output", type=Path, required=True)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--learning-rate", type=float, default=0.05)
parser.add_argument("--resume", type=Path)
args = parser.parse_args()

with args.data.open(encoding="utf-8-sig") as file:
    points = [(float(row["x"]), float(row["y"])) for row in csv.DictReader(file)]
state = json.loads((args.resume / "model.json").read_text()) if args.resume else {"step": 0, "slope": 0, "offset": 0}

for step in range(state["step"] + 1, args.steps + 1):
    errors = [(x, state["slope"] * x + state["offset"] - y) for x, y in points]
    state["slope"] -= args.learning_rate * 2 * sum(x * error for x, error in errors) / len(points)
    state["offset"] -= args.learning_rate * 2 * sum(error for _, error in errors) / len(points)
    state["step"] = step
    if step % 25 == 0 or step == args.steps:
        print(f"step {step} loss {sum(error**2 for _, error in errors) / len(points):.5f}")
        folder = args.output / f"step-{step}"
        folder.mkdir(exist_ok=True)
        (folder / "model.json").write_text(json.dumps(state))
        (folder / "DONE").touch()
