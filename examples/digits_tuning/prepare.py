"""Splits the handwritten digits three ways, and adds each training image shifted by a pixel in every direction."""

import argparse
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("digits", type=Path, help="a CSV file: 64 pixels and the digit on each line")
parser.add_argument("output", type=Path)
args = parser.parse_args()

table = np.random.default_rng(0).permutation(np.loadtxt(args.digits, delimiter=",", dtype=np.float32))
for name, rows in {"held_out": table[:400], "validation": table[400:700], "train": table[700:]}.items():
    images, labels = rows[:, :64].reshape(-1, 8, 8) / 16, rows[:, 64].astype(np.int64)
    if name == "train":
        padded = np.pad(images, ((0, 0), (1, 1), (1, 1)))
        images = np.concatenate([padded[:, y : y + 8, x : x + 8] for y in range(3) for x in range(3)])
        labels = np.tile(labels, 9)
    np.savez(args.output / f"{name}.npz", images=images[:, None], labels=labels)
    print(f"{name}: {len(labels)} images")
