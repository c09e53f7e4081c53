"""Trains on every local device: with MirroredStrategy on TensorFlow, and DataParallel on JAX.

KERAS_BACKEND=jax python examples/distributed.py
"""

import argparse
import contextlib

import keras

from keras_compnet import build_compnet
from keras_compnet.synthetic.objects import CLASS_NAMES, draw_objects

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--size", type=int, default=64)
parser.add_argument("--drawings", type=int, default=320)
parser.add_argument("--epochs", type=int, default=5)
options = parser.parse_args()

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    strategy = tf.distribute.MirroredStrategy()
    scope, devices = strategy.scope(), strategy.num_replicas_in_sync
else:
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    scope, devices = contextlib.nullcontext(), len(keras.distribution.list_devices())

with scope:
    backbone = keras.Sequential(
        [keras.layers.Rescaling(1 / 127.5, -1)]
        + [keras.layers.Conv2D(width, 5, strides=2, padding="same", activation="relu") for width in (16, 32, 64)]
    )
    model = build_compnet(backbone, class_names=CLASS_NAMES, input_shape=(options.size, options.size, 3))
    model.compile()

# Every batch, the last too, must divide evenly among the devices.
images, labels = draw_objects(options.drawings - options.drawings % devices, size=options.size)
model.fit(images, labels, batch_size=16 * devices, epochs=options.epochs, verbose=2)
model.save("distributed.keras")
