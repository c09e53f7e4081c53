"""Fine-tunes a backbone together with the head. Here the backbone is small and the vehicles are drawn."""

import argparse

import keras

from keras_compnet import build_compnet
from keras_compnet.synthetic.objects import CLASS_NAMES, draw_objects

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=64)
parser.add_argument("--drawings", type=int, default=300)
parser.add_argument("--epochs", type=int, default=5)
options = parser.parse_args()

keras.utils.set_random_seed(0)
images, labels = draw_objects(options.drawings, size=options.size)
backbone = keras.Sequential(
    [keras.layers.Rescaling(1 / 127.5, -1)]
    + [keras.layers.Conv2D(width, 5, strides=2, padding="same", activation="relu") for width in (16, 32, 64)]
)

model = build_compnet(
    backbone, class_names=CLASS_NAMES, input_shape=images.shape[1:], trainable_backbone=True, backbone_rate=0.1
)
model.compile(keras.optimizers.Adam(1e-3))  # The backbone learns at a tenth of this.
model.fit(images, labels, validation_split=0.2, epochs=options.epochs, verbose=2)

# The features have moved, so fit the occluders and the map's calibration to them again.
model.adapt(images, labels)
model.save("fine_tuned.keras")
