"""A small residual network on handwritten digits. Every rank writes its share of a torch.distributed checkpoint."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

parser = argparse.ArgumentParser()
parser.add_argument("--data", type=Path, required=True, help="a CSV file: 64 pixels and the digit on each line")
parser.add_argument("--output", type=Path, required=True)
parser.add_argument("--steps", type=int, default=120)
parser.add_argument("--learning-rate", type=float, default=0.003)
parser.add_argument("--save-every", type=int, default=40)
parser.add_argument("--resume", type=Path, help="a checkpoint of this run to go on from")
args = parser.parse_args()


def convolution(inputs, outputs, size=3, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.body = nn.Sequential(convolution(inputs, outputs, stride=stride), nn.ReLU(), convolution(outputs, outputs))
        self.shortcut = nn.Identity() if (inputs, stride) == (outputs, 1) else convolution(inputs, outputs, 1, stride)

    def forward(self, images):
        return torch.relu(self.body(images) + self.shortcut(images))


torch.set_num_threads(1)
torch.manual_seed(0)
dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()

table = torch.tensor([[float(cell) for cell in line.split(",")] for line in args.data.read_text().split()])
table = table[torch.randperm(len(table))]
images, labels = table[:, :64].reshape(-1, 1, 8, 8) / 16, table[:, 64].long()
HELD_OUT = 360

network = nn.Sequential(
    convolution(1, 16),
    nn.ReLU(),
    Block(16, 16),
    Block(16, 32, stride=2),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(32, 10),
)
parallel = nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.AdamW(parallel.parameters())


def snapshot(step):
    weights, moments = get_state_dict(parallel, optimizer)
    return {"step": step, "network": weights, "optimizer": moments}


first_step = 1
if args.resume:
    dcp.load(saved := snapshot(0), checkpoint_id=args.resume)
    set_state_dict(parallel, optimizer, model_state_dict=saved["network"], optim_state_dict=saved["optimizer"])
    first_step = saved["step"] + 1

for step in range(first_step, args.steps + 1):
    optimizer.param_groups[0]["lr"] = args.learning_rate * min(1, 2 * (1 - (step - 1) / args.steps))
    rows = torch.randint(HELD_OUT, len(images), (32 * world_size,), generator=torch.Generator().manual_seed(step))
    mine = rows[rank::world_size]
    loss = nn.functional.cross_entropy(parallel(images[mine]), labels[mine])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % args.save_every == 0 or step == args.steps:
        dcp.save(snapshot(step), checkpoint_id=args.output / f"step-{step}")
        if rank == 0:
            with torch.no_grad():
                right = network.eval()(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]
            network.train()
            print(f"step {step} loss {loss.item():.4f} accuracy {right.float().mean():.4f}")

dist.barrier()
dist.destroy_process_group()
