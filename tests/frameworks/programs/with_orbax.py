"""A CheckpointManager that tracks the best score, finding its own latest step."""

import sys

import jax
import numpy as np
import orbax.checkpoint as ocp
from task import EPOCHS, INPUTS, RATE, WIDTH, args, batches, loss_of

if args.score:
    print(loss_of(INPUTS @ ocp.StandardCheckpointer().restore(f"{args.score}/default")["weights"]))
    sys.exit()

gradient = jax.grad(lambda weights, inputs, targets: ((inputs @ weights - targets) ** 2).mean())
options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["val_loss"], best_mode="min")
with ocp.CheckpointManager(args.output, options=options) as manager:
    start = manager.latest_step() or 0
    weights = np.random.default_rng(0).normal(0, 1e-3, (WIDTH, WIDTH)).astype("float32")
    if start:
        weights = manager.restore(start, args=ocp.args.StandardRestore({"weights": weights}))["weights"]
    for epoch in range(start + 1, EPOCHS + 1):
        for inputs, targets in batches(np.asarray):
            weights = weights - RATE * np.sign(gradient(weights, inputs, targets))
        print(f"epoch {epoch} val_loss {(loss := loss_of(INPUTS @ weights)):.6f}")
        manager.save(epoch, args=ocp.args.StandardSave({"weights": weights}), metrics={"val_loss": loss})
        manager.wait_until_finished()
