"""A small network on handwritten digits, with PyTorch DistributedDataParallel. It knows nothing of trainflow.

Each step's batch depends on the step alone, so a run that resumes ends with the same weights as one that never stopped.
"""

import argparse
import json
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--data", type=Path, required=True, help="a CSV file: 64 pixels and the digit on each line")
parser.add_argument("--output", type=Path, required=True)
parser.add_argument("--steps", type=int, default=600)
parser.add_argument("--learning-rate", type=float, default=0.05)
parser.add_argument("--save-every", type=int, default=100)
parser.add_argument("--pause", type=float, default=0, help="seconds to wait after each step, to make a run long")
parser.add_argument("--resume", type=Path, help="a checkpoint of this run to go on from")
parser.add_argument("--weights", type=Path, help="a checkpoint whose weights to start from")
args = parser.parse_args()

torch.set_num_threads(1)
torch.manual_seed(0)
dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()

table = torch.tensor([[float(cell) for cell in line.split(",")] for line in args.data.read_text().split()])
table = table[torch.randperm(len(table))]
held_out, training = table[:360], table[360:]

network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.SGD(network.parameters(), lr=args.learning_rate, momentum=0.9)
first_step = 1
if args.resume or args.weights:
    saved = torch.load(args.resume or args.weights)
    network.load_state_dict(saved["network"])
    if args.resume:
        optimizer.load_state_dict(saved["optimizer"])
        first_step = saved["step"] + 1
# DDP otherwise reorders its buckets after the first step, which changes the order of sums in a resumed run.
parallel = nn.parallel.DistributedDataParallel(network, find_unused_parameters=world_size > 2)

told_to_stop = torch.zeros(1)
signals = []
signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))


def save(step, loss):
    with torch.no_grad():
        accuracy = (network(held_out[:, :64] / 16).argmax(1) == held_out[:, 64]).float().mean().item()
    print(f"step {step} loss {loss:.4f} accuracy {accuracy:.4f}")
    state = {"step": step, "network": network.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state, args.output / f"step-{step}.pt")
    (args.output / "evaluation.json").write_text(json.dumps({"step": step, "held_out_accuracy": accuracy}))


for step in range(first_step, args.steps + 1):
    rows = torch.randint(len(training), (48 * world_size,), generator=torch.Generator().manual_seed(step))
    batch = training[rows[rank::world_size]]
    loss = nn.functional.cross_entropy(parallel(batch[:, :64] / 16), batch[:, 64].long())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    # The ranks agree on the step at which to stop, since a signal reaches each at a different moment.
    dist.all_reduce(told_to_stop.fill_(len(signals)))
    if rank == 0 and (step % args.save_every == 0 or step == args.steps or told_to_stop):
        save(step, loss.item())
    if told_to_stop:
        break
    time.sleep(args.pause)

dist.barrier()
dist.destroy_process_group()
