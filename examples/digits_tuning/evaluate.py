"""Prints a checkpoint's accuracy on digits that training never saw."""

import argparse
from pathlib import Path

import torch
from network import build, load

parser = argparse.ArgumentParser()
parser.add_argument("checkpoint", type=Path)
parser.add_argument("digits", type=Path, help="a file that prepare.py wrote")
args = parser.parse_args()

saved = torch.load(args.checkpoint)
network = build(saved["channels"])
network.load_state_dict(saved["network"])
images, labels = load(args.digits)
with torch.no_grad():
    print(f"accuracy {(network(images).argmax(1) == labels).float().mean():.4f}")
