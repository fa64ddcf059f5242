import os

import keras
import numpy as np

os.chdir(os.environ["TRAINFLOW_OUTPUT_DIR"])
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
callbacks = [keras.callbacks.CSVLogger("training.log"), keras.callbacks.TensorBoard(histogram_freq=1)]
rows = np.ones((8, 1))
model.fit(rows, rows, epochs=4, validation_data=(rows, rows), validation_freq=2, callbacks=callbacks, verbose=0)
