"""Trains on a folder with a subfolder for each class, scores the model under occlusion, and draws its maps.

python examples/own_folder.py photos
"""

import argparse

import keras

from keras_compnet import build_compnet, data, plots
from keras_compnet.evaluation import evaluate

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder")
parser.add_argument("--backbone", default="ResNet50", help="as for build_compnet, or a .keras file")
parser.add_argument("--size", type=int, default=224)
options = parser.parse_args()

photos = data.from_folder(options.folder, image_size=(options.size, options.size), validation_split=0.2)
backbone = keras.saving.load_model(options.backbone) if options.backbone.endswith(".keras") else options.backbone
model = build_compnet(backbone, class_names=photos.class_names, input_shape=(options.size, options.size, 3))
model.compile()
model.fit(photos.train, validation_data=photos.validation, epochs=3, cache=True)
model.save("model.keras")

print(evaluate(model, photos.validation, max_images=50))
images, _ = next(photos.validation.as_numpy_iterator())
plots.overlays(model, images[:8]).savefig("overlays.png")
