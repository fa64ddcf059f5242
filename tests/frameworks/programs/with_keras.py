"""ModelCheckpoint twice: every epoch under a name with its score, and the best. KERAS_SUFFIX is their format."""

import os
import sys
from pathlib import Path

import keras
from task import BATCH, EPOCHS, INPUTS, RATE, TRAINING, VALIDATION, WIDTH, args, loss_of

suffix = os.environ["KERAS_SUFFIX"]
model = keras.Sequential([keras.Input((WIDTH,)), keras.layers.Dense(WIDTH, use_bias=False, kernel_initializer="zeros")])
model.compile(keras.optimizers.Adam(RATE), "mse")
if saved := args.resume or args.score:
    model.optimizer.build(model.trainable_variables)
    model.load_weights(saved)
if args.score:
    print(loss_of(model(INPUTS)))
    sys.exit()

only_weights = {"save_weights_only": suffix == ".weights.h5"}
so_far = [float(path.name.removesuffix(suffix).partition("-")[2]) for path in Path(args.output).glob(f"0*{suffix}")]
callbacks = [
    keras.callbacks.LambdaCallback(
        on_epoch_end=lambda n, logs: print(f"epoch {n + 1} val_loss {logs['val_loss']:.6f}")
    ),
    keras.callbacks.ModelCheckpoint(f"{args.output}/{{epoch:02d}}-{{val_loss:.4f}}{suffix}", **only_weights),
    keras.callbacks.ModelCheckpoint(
        f"{args.output}/best{suffix}",
        save_best_only=True,
        initial_value_threshold=min(so_far, default=None),
        **only_weights,
    ),
]
start = int(Path(args.resume).name[:2]) if args.resume else 0
model.fit(INPUTS, TRAINING, BATCH, EPOCHS, 0, callbacks, validation_data=(INPUTS, VALIDATION), initial_epoch=start)
