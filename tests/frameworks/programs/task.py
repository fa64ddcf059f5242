"""The task of every program here: a linear map whose validation loss falls, is lowest in epoch 3 or so, and rises.

It is trained toward twice the map that it is validated against. Its weights take 16 KiB.
"""

import argparse

import numpy as np

WIDTH, EPOCHS, BATCH, BATCHES, RATE = 64, 8, 64, 4, 0.01
INPUTS = np.random.default_rng(0).normal(size=(BATCH * BATCHES, WIDTH)).astype("float32")
VALIDATION = INPUTS @ np.full((WIDTH, WIDTH), 0.1, "float32")
TRAINING = 2 * VALIDATION

parser = argparse.ArgumentParser()
parser.add_argument("--output")
parser.add_argument("--resume")
parser.add_argument("--score", help="print the validation loss of this model, and do not train")
args = parser.parse_args()


def batches(convert):
    return list(zip(*(map(convert, np.split(table, BATCHES)) for table in (INPUTS, TRAINING)), strict=True))


def loss_of(predictions):
    return float(((np.asarray(predictions) - VALIDATION) ** 2).mean())


def torch_model():
    import torch

    torch.set_num_threads(1)
    model = torch.nn.Linear(WIDTH, WIDTH, bias=False)
    torch.nn.init.zeros_(model.weight)
    return model


def torch_loss(model):
    import torch

    with torch.no_grad():
        return loss_of(model(torch.tensor(INPUTS)))
