"""Images, and `tf.data` pipelines from folders, CSV files and TensorFlow Datasets."""

from keras_compnet._inputs.image_files import load_images, read_image, resize_image
from keras_compnet._inputs.listing import find_images
from keras_compnet.data.folders import from_folder
from keras_compnet.data.splits import Splits
from keras_compnet.data.tables import from_csv
from keras_compnet.data.tfds import from_tfds

__all__ = [
    "Splits",
    "find_images",
    "from_csv",
    "from_folder",
    "from_tfds",
    "load_images",
    "read_image",
    "resize_image",
]
