import argparse

import torch
from accelerate import Accelerator

parser = argparse.ArgumentParser()
parser.add_argument("--output_dir")
parser.add_argument("--resume_from_checkpoint")
args = parser.parse_args()

accelerator = Accelerator(log_with="tensorboard", project_dir=args.output_dir)
accelerator.init_trackers("no_trainer", {"rate": 0.1})
model = torch.nn.Linear(64, 64)
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.1))
for step in (10, 20):
    accelerator.backward(model(torch.ones(64)).square().mean())
    optimizer.step()
    accelerator.log({"ranks": accelerator.reduce(torch.ones(1)).item()}, step=step)
    accelerator.save_state(f"{args.output_dir}/step_{step}")
accelerator.end_training()
