"""Teaches a backbone to see through occluders. Here the backbone is small and the vehicles are drawn."""

import argparse

import keras

from keras_compnet import build_compnet
from keras_compnet.evaluation import compare
from keras_compnet.synthetic.objects import CLASS_NAMES, draw_objects

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=64)
parser.add_argument("--drawings", type=int, default=300)
parser.add_argument("--epochs", type=int, default=20)
options = parser.parse_args()

keras.utils.set_random_seed(0)
images, labels = draw_objects(options.drawings, size=options.size)

# Fine-tuning keeps a backbone's clean features, so they must be good ones. Yours would come pretrained.
backbone = keras.Sequential(
    [keras.Input(images.shape[1:]), keras.layers.Rescaling(1 / 127.5, -1)]
    + [keras.layers.Conv2D(width, 5, strides=2, padding="same", activation="relu") for width in (16, 32, 64)]
)
pooled = keras.Sequential(
    [backbone, keras.layers.GlobalMaxPooling2D(), keras.layers.Dense(len(CLASS_NAMES), "softmax")]
)
pooled.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
pooled.fit(images, labels, epochs=options.epochs, verbose=0)

frozen = build_compnet(backbone, class_names=CLASS_NAMES)
frozen.adapt(images, labels)

model = build_compnet(backbone, class_names=CLASS_NAMES, trainable_backbone=True)
model.compile()
model.fit(images, labels, epochs=options.epochs, verbose=2)  # adapts, trains on occluded copies and recalibrates
model.save("fine_tuned.keras")

test = draw_objects(options.drawings // 3, size=options.size, seed=1)
for name, report in compare({"frozen": frozen, "fine-tuned": model}, *test, copies=3).items():
    print(f"{name}: {report.accuracy('clean')} clean, {report.accuracy()} occluded")
