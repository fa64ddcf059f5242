"""write_checkpoints.py FRAMEWORK FOLDER: has a real framework save a few checkpoints. Runs in .tools/frameworks."""

import shutil
import sys
from pathlib import Path

import numpy as np


def tensorflow(folder):
    import tensorflow as tf

    variables = [tf.Variable(np.ones(10 + number)) for number in range(80)]
    by_size = tf.train.experimental.MaxShardSizePolicy(max_shard_size=20_000)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=by_size)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(variables=variables), folder / "manager", None)
    for step in (9, 10):
        manager.save(step, options=options)
    (folder / "saver").mkdir()
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:  # As an estimator saves.
        session.run(tf.compat.v1.get_variable("weights", [100]).initializer)
        saver = tf.compat.v1.train.Saver(sharded=True)
        for step in (9, 10):
            saver.save(session, str(folder / "saver/model.ckpt"), global_step=step)


def lightning(folder):
    import lightning
    import torch
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.demos.boring_classes import BoringModel

    torch.set_num_threads(1)
    every_step = ModelCheckpoint(folder, every_n_train_steps=1, save_top_k=-1)
    trainer = lightning.Trainer(max_steps=10, limit_train_batches=4, logger=False, callbacks=[every_step])
    trainer.fit(BoringModel())


def mindspore(folder):
    import mindspore as ms
    from mindspore import nn, train

    ms.set_device("CPU")
    rows = [(np.ones(4, np.float32), np.ones(2, np.float32))] * 5
    data = ms.dataset.GeneratorDataset(rows, ["x", "y"], python_multiprocessing=False).batch(1)
    network = nn.Dense(4, 2)
    kinds = {"plain": {}, "crc": {"crc_check": True}, "safetensors": {"format": "safetensors"}}
    savers = [
        train.ModelCheckpoint("net", str(folder / name), train.CheckpointConfig(3, keep_checkpoint_max=9, **options))
        for name, options in kinds.items()
    ]
    model = train.Model(network, nn.MSELoss(), nn.SGD(network.trainable_params()))
    model.train(2, data, callbacks=savers, dataset_sink_mode=False)
    (folder / "named").mkdir()
    ms.save_checkpoint(network, str(folder / "named/final.ckpt"))


def orbax(folder):
    import orbax.checkpoint as ocp

    def keep_what_a_crash_would_leave(event, arguments):
        if event == "os.rename" and Path(arguments[1]) == folder / "whole/10":
            shutil.copytree(folder / "whole", folder / "interrupted")

    sys.addaudithook(keep_what_a_crash_would_leave)
    with ocp.CheckpointManager(folder / "whole") as manager:
        for step in (9, 10):
            manager.save(step, args=ocp.args.StandardSave({"weights": np.arange(100.0)}))
            manager.wait_until_finished()


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
