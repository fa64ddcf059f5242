"""Trains a small convolutional network on the prepared digits. It knows nothing of sweeps or pruning."""

import argparse
from pathlib import Path

import torch
from network import build, load
from torch.nn.functional import cross_entropy

parser = argparse.ArgumentParser()
parser.add_argument("--data", type=Path, required=True, help="the folder that prepare.py wrote")
parser.add_argument("--output", type=Path, required=True)
parser.add_argument("--steps", type=int, default=3000)
parser.add_argument("--learning-rate", type=float, default=0.01)
parser.add_argument("--channels", type=int, default=16)
parser.add_argument("--resume", type=Path, help="a checkpoint of this run to go on from")
args = parser.parse_args()

torch.manual_seed(0)
images, labels = load(args.data / "train.npz")
validation_images, validation_labels = load(args.data / "validation.npz")
network = build(args.channels)
optimizer = torch.optim.SGD(network.parameters(), lr=args.learning_rate, momentum=0.9)
first_step = 1
if args.resume:
    saved = torch.load(args.resume)
    network.load_state_dict(saved["network"])
    optimizer.load_state_dict(saved["optimizer"])
    first_step = saved["step"] + 1

for step in range(first_step, args.steps + 1):
    optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - (step - 1) / args.steps)
    rows = torch.randint(len(labels), (64,), generator=torch.Generator().manual_seed(step))
    optimizer.zero_grad()
    cross_entropy(network(images[rows]), labels[rows]).backward()
    optimizer.step()
    if step % 50 == 0 or step == args.steps:
        with torch.no_grad():
            print(f"step {step} validation loss {cross_entropy(network(validation_images), validation_labels):.4f}")
    if step % 500 == 0 or step == args.steps:
        state = {"network": network.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save({"step": step, "channels": args.channels, **state}, args.output / f"step-{step}.pt")
