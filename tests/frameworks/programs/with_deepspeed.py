"""ZeRO stage 2, finding its own latest checkpoint."""

import os
import sys

import deepspeed
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from task import BATCH, BATCHES, EPOCHS, RATE, args, batches, torch_loss, torch_model

model = torch_model()
if args.score:
    model.load_state_dict(get_fp32_state_dict_from_zero_checkpoint(os.path.dirname(args.score)))
    print(torch_loss(model))
    sys.exit()

settings = {"train_micro_batch_size_per_gpu": BATCH, "zero_optimization": {"stage": 2}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters(), RATE), config=settings)
engine.load_checkpoint(args.output)

for epoch in range(engine.global_steps // BATCHES + 1, EPOCHS + 1):
    for inputs, targets in batches(torch.tensor):
        engine.backward(torch.nn.functional.mse_loss(engine(inputs), targets))
        engine.step()
    print(f"epoch {epoch} val_loss {torch_loss(model):.6f}")
    engine.save_checkpoint(args.output)
