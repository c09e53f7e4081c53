"""Stacks the four layers in a Functional model, and trains it with all four loss terms on drawn vehicles."""

import argparse

import keras

from keras_compnet import CompositionalMixture, OccluderModel, OcclusionReasoning, VMFKernel
from keras_compnet.initialization import adapt_layers
from keras_compnet.losses import ClassLoss, MixtureLoss
from keras_compnet.regularizers import VMFRegularizer, WeightDecay
from keras_compnet.synthetic.objects import CLASS_NAMES, draw_objects

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--size", type=int, default=64)
parser.add_argument("--drawings", type=int, default=300)
parser.add_argument("--epochs", type=int, default=5)
options = parser.parse_args()

keras.utils.set_random_seed(0)
images, labels = draw_objects(options.drawings, size=options.size)
pixels = keras.Input(images.shape[1:])
backbone = keras.Sequential(
    [keras.Input(images.shape[1:]), keras.layers.Rescaling(1 / 127.5, -1)]
    + [keras.layers.Conv2D(width, 5, strides=2, padding="same", activation="relu") for width in (16, 32, 64)]
)

features = WeightDecay(backbone, 1e-5)(pixels)
densities = VMFKernel(128, similarity_regularizer=VMFRegularizer(3.0))(features)
objects = CompositionalMixture(len(CLASS_NAMES), num_mixtures=2)(densities)
occluders = OccluderModel(num_occluders=3)(densities)
result = OcclusionReasoning(return_maps=True)([objects, occluders])

model = keras.Model(pixels, [result["scores"], result["visible_likelihood"]])
adapt_layers(model, images, labels, backbone=backbone)
model.compile(keras.optimizers.Adam(1e-4), [ClassLoss(temperature=2), MixtureLoss()], loss_weights=[1, 0.3])
model.fit(images, [labels, labels], epochs=options.epochs, verbose=2)
model.save("hand_stacked.keras")

images, labels = draw_objects(60, size=options.size, seed=1)
scores, maps = keras.Model(pixels, [result["scores"], result["occlusion"]]).predict(images, verbose=0)
print(f"Accuracy on new drawings: {(scores.argmax(axis=1) == labels).mean():.0%}. Maps: {maps.shape}")
