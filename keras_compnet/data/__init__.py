"""Images, and `tf.data` pipelines from folders, CSV files, labelled frames and TensorFlow Datasets."""

from keras_compnet._inputs.image_files import load_images, read_image, resize_image
from keras_compnet._inputs.listing import find_images
from keras_compnet.data.boxes import BoxSplits, from_boxes
from keras_compnet.data.folders import from_folder
from keras_compnet.data.splits import Splits
from keras_compnet.data.tables import from_csv
from keras_compnet.data.tfds import from_tfds
from keras_compnet.labels.annotations import Annotations, read_boxes
from keras_compnet.labels.detections import from_detections, to_detections
from keras_compnet.labels.segmenting import segment_boxes
from keras_compnet.labels.writing import write_boxes
from keras_compnet.structures.frames import Frame

__all__ = [
    "Annotations",
    "BoxSplits",
    "Frame",
    "Splits",
    "find_images",
    "from_boxes",
    "from_csv",
    "from_detections",
    "from_folder",
    "from_tfds",
    "load_images",
    "read_boxes",
    "read_image",
    "resize_image",
    "segment_boxes",
    "to_detections",
    "write_boxes",
]
