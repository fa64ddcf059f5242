"""Softmax regression on handwritten digits. Each MPI rank holds some of the rows, and their gradients are summed.

So any number of ranks arrives at the same weights, but for rounding.
"""

import argparse
from pathlib import Path

import numpy as np
from mpi4py import MPI
from safetensors.numpy import load_file, save_file

parser = argparse.ArgumentParser()
parser.add_argument("--data", type=Path, required=True, help="a CSV file: 64 pixels and the digit on each line")
parser.add_argument("--output", type=Path, required=True)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--learning-rate", type=float, default=1.0)
parser.add_argument("--save-every", type=int, default=100)
parser.add_argument("--resume", type=Path, help="a checkpoint of this run to go on from")
args = parser.parse_args()

world = MPI.COMM_WORLD
table = np.random.default_rng(0).permutation(np.loadtxt(args.data, delimiter=","))
features, labels = np.c_[table[:, :64] / 16, np.ones(len(table))], table[:, 64].astype(int)
HELD_OUT = 360
mine = slice(HELD_OUT + world.rank, None, world.size)
rows, wanted, count = features[mine], np.eye(10)[labels[mine]], len(table) - HELD_OUT
print(f"rank {world.rank} of {world.size} on {MPI.Get_processor_name()} has {len(rows)} rows")

state = load_file(args.resume) if args.resume else {"weights": np.zeros((65, 10)), "step": np.array([0])}
weights = state["weights"]

for step in range(state["step"].item() + 1, args.steps + 1):
    scores = rows @ weights
    chances = np.exp(scores - scores.max(1, keepdims=True))
    chances /= chances.sum(1, keepdims=True)
    world.Allreduce(MPI.IN_PLACE, gradient := rows.T @ (chances - wanted))
    weights = weights - args.learning_rate * gradient / count
    if step % args.save_every == 0 or step == args.steps:
        loss = world.allreduce(-np.log(chances[wanted == 1]).sum()) / count
        if world.rank == 0:
            accuracy = np.mean((features[:HELD_OUT] @ weights).argmax(1) == labels[:HELD_OUT])
            print(f"step {step} loss {loss:.4f} accuracy {accuracy:.4f}")
            save_file({"weights": weights, "step": np.array([step])}, args.output / f"step-{step}.safetensors")
