"""Trains with every loss term, overlays, kernel use and the projector in TensorBoard.

python examples/tensorboard_run.py
python examples/tensorboard_run.py --data photos --backbone ResNet50 --size 224
"""

import argparse

import keras
import tensorflow as tf

from keras_compnet import FeatureCache, build_compnet, data
from keras_compnet.callbacks import OcclusionMonitor
from keras_compnet.synthetic.objects import CLASS_NAMES, draw_objects

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--data", help="a folder with a subfolder for each class (default: drawn vehicles)")
parser.add_argument("--backbone", help="a Keras Applications name or KerasHub preset (default: a small random one)")
parser.add_argument("--size", type=int, default=64)
parser.add_argument("--drawings", type=int, default=300)
parser.add_argument("--epochs", type=int, default=5)
parser.add_argument("--logs", default="logs")
options = parser.parse_args()

keras.utils.set_random_seed(0)
if options.data:
    splits = data.from_folder(options.data, image_size=(options.size, options.size), validation_split=0.2)
    train, validation, class_names = splits.train, splits.validation, splits.class_names
else:
    drawings = tf.data.Dataset.from_tensor_slices(draw_objects(options.drawings, size=options.size))
    held_out = options.drawings // 5
    train, validation, class_names = drawings.skip(held_out).batch(32), drawings.take(held_out).batch(32), CLASS_NAMES

backbone = options.backbone or keras.Sequential(
    [keras.layers.Rescaling(1 / 127.5, -1)]
    + [keras.layers.Conv2D(width, 5, strides=2, padding="same", activation="relu") for width in (16, 32, 64)]
)

model = build_compnet(backbone, class_names=class_names, input_shape=(options.size, options.size, 3))
model.compile()
cache = FeatureCache()
model.fit(
    train,
    validation_data=validation,
    epochs=options.epochs,
    cache=cache,
    verbose=2,
    callbacks=[
        OcclusionMonitor(validation, log_dir=options.logs, cache=cache),
        keras.callbacks.TensorBoard(options.logs),
    ],
)
print(f"Now run: tensorboard --logdir {options.logs}")
