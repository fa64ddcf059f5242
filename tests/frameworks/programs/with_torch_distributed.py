"""DistributedDataParallel, saving the model and the optimizer as two torch.distributed checkpoints in one folder."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from task import EPOCHS, RATE, args, batches, torch_loss, torch_model
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

model = torch_model()
if args.score:
    dcp.load(model.state_dict(), checkpoint_id=f"{args.score}/model")
    print(torch_loss(model))
    sys.exit()

dist.init_process_group("gloo")
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(parallel.parameters(), RATE)
start = 1
if args.resume:
    weights, moments = get_state_dict(parallel, optimizer)
    dcp.load(weights, checkpoint_id=f"{args.resume}/model")
    dcp.load(moments, checkpoint_id=f"{args.resume}/optimizer")
    set_state_dict(parallel, optimizer, model_state_dict=weights, optim_state_dict=moments)
    start = int(args.resume.rpartition("_")[2]) + 1

for epoch in range(start, EPOCHS + 1):
    for inputs, targets in batches(torch.tensor):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(parallel(inputs), targets).backward()
        optimizer.step()
    print(f"epoch {epoch} val_loss {torch_loss(model):.6f}")
    for name, state in zip(("model", "optimizer"), get_state_dict(parallel, optimizer), strict=True):
        dcp.save(state, checkpoint_id=f"{args.output}/epoch_{epoch}/{name}")
dist.destroy_process_group()
