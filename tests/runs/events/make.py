"""Writes the event files beside it, with the Python of `make test-frameworks`."""

import os
import socket
from pathlib import Path

import numpy as np
import tensorflow as tf
from torch.utils.tensorboard import SummaryWriter

os.chdir(Path(__file__).parent)
socket.gethostname = lambda: "node"
with SummaryWriter("torch") as writer:
    writer.add_scalar("train/loss", 0.9, 0)
    writer.add_text("notes", "not a number")
    writer.add_histogram("weights", np.arange(9.0), 1, bins=3)
    writer.add_image("sample", np.random.default_rng(0).random((3, 80, 80)))
    writer.add_scalar("hp_metric", -1)
    writer.add_scalar("train/loss", 0.1, 10, new_style=True)
    writer.add_scalar("train/loss", -2.5, 5_000_000_000, new_style=True, double_precision=True)
for folder, losses in {"train": (3, 2), "validation": (4, 3.5)}.items():
    with tf.summary.create_file_writer(folder).as_default():
        tf.summary.write("vector", tf.constant([1.0, 2.0]), 0)
        for epoch, loss in enumerate(losses):
            tf.summary.scalar("epoch_loss", loss, epoch)
