"""What the programs in this folder share: their options, the data, and the line that they print.

Each trains softmax regression on the whole table in every step, with the rows dealt out among the ranks. The weights
start at zero, so all of them print the same loss, however many ranks they have. Ranks that trained alone would not.
"""

import argparse

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--data", required=True, help="a CSV file: 64 pixels and the digit on each line")
parser.add_argument("--steps", type=int, default=50)

RATE = 1.0
ROWS = 1792
"""Many numbers of ranks can share this many evenly."""


def load(path, rank=0, ranks=1):
    """One rank's pixels and digits."""
    table = np.loadtxt(path, delimiter=",", dtype="float32")[:ROWS][rank::ranks]
    return table[:, :64] / 16, table[:, 64].astype("int64")


def report(step, loss, ranks):
    if step % 10 == 0:
        print(f"step {step} loss {float(loss):.4f} ranks {ranks}")


def torch_model():
    import torch

    model = torch.nn.Linear(64, 10, bias=False)
    torch.nn.init.zeros_(model.weight)
    return model
