"""Show where each box of a frame is hidden, with an exported model and without Keras.

keras-compnet export model.keras --boxes --out model.onnx
pip install numpy pillow onnxruntime
python examples/onnx_frame.py model.onnx photo.jpg --box 120 80 340 260 --box 300 90 420 280
"""

import argparse
import json

import numpy as np
import onnxruntime
from PIL import Image, ImageDraw, ImageOps

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model")
parser.add_argument("photo")
parser.add_argument("--box", nargs=4, type=float, action="append", required=True, help="left, top, right and bottom")
parser.add_argument("--out", default="frame.png")
args = parser.parse_args()

session = onnxruntime.InferenceSession(args.model)
class_names = json.loads(session.get_modelmeta().custom_metadata_map["class_names"])
photo = ImageOps.exif_transpose(Image.open(args.photo)).convert("RGB")
outputs = session.run(None, {"frame": np.asarray(photo, "float32"), "boxes": np.array(args.box, "float32")})
found = {output.name: values for output, values in zip(session.get_outputs(), outputs, strict=True)}

for row, label in enumerate(found["labels"]):
    occluder = f", mostly by box {found['occluded_by'][row]}" if found["occluded_by"][row] >= 0 else ""
    print(f"{row}: {class_names[label]}, {found['occluded_fraction'][row]:.0%} hidden{occluder}")

    # A small mask spans its row of `mask_boxes`.
    edges = found["mask_boxes"][row]
    left, top, right, bottom = np.r_[np.floor(edges[:2]), np.ceil(edges[2:])].astype(int).tolist()
    for name, colour in (("visible_masks", "lime"), ("hidden_masks", "red")):
        small = Image.fromarray(found[name][row])
        mask = np.asarray(small.resize((right - left, bottom - top), Image.Resampling.BILINEAR)) > 0.5
        photo.paste(colour, (left, top), Image.fromarray(mask * np.uint8(100)))
    ImageDraw.Draw(photo).rectangle(found["amodal_boxes"][row].tolist(), outline="white")
photo.save(args.out)
