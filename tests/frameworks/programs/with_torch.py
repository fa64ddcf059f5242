"""A hand-written loop: the old format without zip, a step that starts again each epoch, and a best.pt."""

import sys

import torch
from task import EPOCHS, RATE, args, batches, torch_loss, torch_model

model = torch_model()
if args.score:
    model.load_state_dict(torch.load(args.score))
    print(torch_loss(model))
    sys.exit()

optimizer = torch.optim.Adam(model.parameters(), RATE)
start, best = 1, float("inf")
if args.resume:
    saved = torch.load(args.resume)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    start, best = saved["epoch"] + 1, saved["best"]

for epoch in range(start, EPOCHS + 1):
    for inputs, targets in batches(torch.tensor):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    print(f"epoch {epoch} val_loss {(loss := torch_loss(model)):.6f}")
    if loss < best:
        best = loss
        torch.save(model.state_dict(), f"{args.output}/best.pt")
    state = {"epoch": epoch, "best": best, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
    path = f"{args.output}/epoch{epoch}_step{1000 - 100 * epoch}.pt"
    torch.save(state, path, _use_new_zipfile_serialization=False)
