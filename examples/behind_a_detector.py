"""Ask how hidden each of a detector's boxes is, and where the whole object would end.

pip install 'keras-compnet[supervision]' transformers timm torch
keras-compnet train LABELLED_FRAMES --out model.keras
python examples/behind_a_detector.py model.keras photo.jpg --keep car person
"""

import argparse

import keras
import transformers
from PIL import Image

from keras_compnet import data, plots

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model")
parser.add_argument("photo")
parser.add_argument("--detector", default="facebook/detr-resnet-50")
parser.add_argument("--keep", nargs="+", help="the detector's classes to explain (default: all)")
parser.add_argument("--out", default="detected.png")
args = parser.parse_args()

model, image = keras.saving.load_model(args.model), data.read_image(args.photo)
detected = transformers.pipeline("object-detection", args.detector)(Image.fromarray(image), threshold=0.9)
kept = [one["box"] for one in detected if not args.keep or one["label"] in args.keep]
boxes = [[box["xmin"], box["ymin"], box["xmax"], box["ymax"]] for box in kept]

# A detector boxes what it sees, so the whole box has to be estimated.
found = model.explain_boxes(image, boxes, visible_only=True)
plots.frame(model, image, found).savefig(args.out, dpi=150)
for row, label in enumerate(found.labels):
    hidden, whole = found.occluded_fraction[row], found.amodal_boxes[row].round().tolist()
    print(f"{row}: {model.class_names[label]}, {hidden:.0%} hidden, whole box {whole}")

# A tracker would refresh its idea of an object's looks from these alone.
detections = data.to_detections(found, model.class_names)
print(f"{len(detections[detections['occluded_fraction'] < 0.1])} of {len(detections)} crops can be trusted")
