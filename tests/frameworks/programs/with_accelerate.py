"""save_state after each epoch, as accelerate's own examples do. Variables choose DDP, DeepSpeed or FSDP."""

import os
import sys

import torch
from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin, PartialState
from task import EPOCHS, RATE, args, batches, torch_loss, torch_model

accelerator = Accelerator()
if os.environ.get("FSDP_ON_THE_CPU"):  # PyTorch can, but accelerate chooses FSDP only on an accelerator.
    PartialState().distributed_type = accelerator.state.distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
model = torch_model()
loader = torch.utils.data.DataLoader(batches(torch.tensor), batch_size=1)
model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters(), RATE), loader)
start = 1
if saved := args.resume or args.score:
    accelerator.load_state(saved)
    start = int(saved.rpartition("_")[2]) + 1
if args.score:
    print(torch_loss(accelerator.unwrap_model(model)))
    sys.exit()

for epoch in range(start, EPOCHS + 1):
    for inputs, targets in loader:
        accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
        optimizer.step()
        optimizer.zero_grad()
    print(f"epoch {epoch} val_loss {torch_loss(accelerator.unwrap_model(model)):.6f}")
    accelerator.save_state(f"{args.output}/epoch_{epoch}")
accelerator.end_training()
