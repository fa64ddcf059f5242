"""A small network on handwritten digits with MindSpore, data-parallel on the CPU. Start it through msrun."""

import argparse
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from mindspore.communication import get_group_size, get_rank, init

parser = argparse.ArgumentParser()
parser.add_argument("--data", type=Path, required=True, help="a CSV file: 64 pixels and the digit on each line")
parser.add_argument("--output", type=Path, required=True)
parser.add_argument("--epochs", type=int, default=10)
parser.add_argument("--resume", help="a checkpoint of this run to go on from")
args = parser.parse_args()

ms.set_device("CPU")
init()
# With NumPy 2, MindSpore 2.10 prints a harmless error through the hook that init() sets. The hook takes it for a
# crash, and msrun's scheduler then fails a job that has ended well.
sys.excepthook = sys.__excepthook__
rank, world_size = get_rank(), get_group_size()
ms.set_seed(0)

table = np.random.default_rng(0).permutation(np.loadtxt(args.data, delimiter=",", dtype=np.float32))
pixels, labels = table[:, :64] / 16, table[:, 64].astype(np.int32)
HELD_OUT, BATCH = 360, 32 * world_size

network = nn.SequentialCell(nn.Dense(64, 64), nn.ReLU(), nn.Dense(64, 10))
optimizer = nn.Momentum(network.trainable_params(), learning_rate=0.1, momentum=0.9)
cross_entropy, all_reduce = nn.CrossEntropyLoss(), ops.AllReduce()
gradients_of = ms.grad(lambda inputs, wanted: cross_entropy(network(inputs), wanted), None, optimizer.parameters)

first_epoch = 1
if args.resume:
    saved = ms.load_checkpoint(args.resume)
    first_epoch = int(saved.pop("epoch")) + 1
    ms.load_param_into_net(optimizer, saved)

folder = args.output / f"rank_{rank}"
folder.mkdir(exist_ok=True)
for epoch in range(first_epoch, args.epochs + 1):
    order = np.random.default_rng(epoch).permutation(np.arange(HELD_OUT, len(table)))
    batches = order[: len(order) // BATCH * BATCH].reshape(-1, BATCH)
    for batch in batches[:, rank::world_size]:
        gradients = gradients_of(ms.Tensor(pixels[batch]), ms.Tensor(labels[batch]))
        optimizer(tuple(all_reduce(gradient) / world_size for gradient in gradients))
    # The optimizer's parameters include the network's.
    ms.save_checkpoint(optimizer, str(folder / f"digits-{epoch}_{len(batches)}.ckpt"), append_dict={"epoch": epoch})
    if rank == 0:
        guesses = network(ms.Tensor(pixels[:HELD_OUT])).asnumpy().argmax(1)
        print(f"epoch {epoch} accuracy {np.mean(guesses == labels[:HELD_OUT]):.4f}")
