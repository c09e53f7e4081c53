"""Saves a stock detector's boxes on those test frames of a folder of masks that have one of its classes.

`accuracy.py --detection --stock` reads them. This needs PyTorch, transformers and timm, and no Keras.
"""

import argparse
import json
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForObjectDetection

MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def detections(model: torch.nn.Module, image: Image.Image, names: dict[str, str], threshold: float) -> list[dict]:
    """It follows DETR's protocol: a shorter side of 800 pixels, unless the longer one would pass 1,333."""
    scale = min(800 / min(image.size), 1333 / max(image.size))
    resized = image.resize([round(scale * side) for side in image.size], Image.Resampling.BILINEAR)
    pixels = torch.frombuffer(bytearray(resized.tobytes()), dtype=torch.uint8).reshape(*resized.size[::-1], 3)
    with torch.no_grad():
        found = model(pixel_values=((pixels / 255 - MEAN) / DEVIATION).permute(2, 0, 1)[None])
    centres, sides = (found.pred_boxes[0] * torch.tensor(image.size * 2)).split(2, dim=1)
    boxes, scores = torch.cat([centres - sides / 2, centres + sides / 2], dim=1), found.logits[0].softmax(-1)
    return [
        {"box": box.tolist(), "label": ours, "score": float(score)}
        for theirs, ours in names.items()
        for box, score in zip(boxes, scores[:, model.config.label2id[theirs]], strict=True)
        if score >= threshold
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("classes", nargs="+", metavar="THEIRS=OURS", help="such as person=Pedestrian")
    parser.add_argument("--model", default="facebook/detr-resnet-50")
    parser.add_argument("--threshold", type=float, default=0.01, help="the lowest score to keep")
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()
    detector, names = (
        AutoModelForObjectDetection.from_pretrained(given.model),
        dict(x.split("=") for x in given.classes),
    )
    document = json.loads((given.folder / "test/instances.json").read_text("utf-8"))
    wanted = {one["id"] for one in document["categories"] if one["name"] in names.values()}
    labelled = {one["image_id"] for one in document["annotations"] if one["category_id"] in wanted}
    files = [given.folder / "test/images" / one["file_name"] for one in document["images"] if one["id"] in labelled]
    frames = {
        file.name: detections(detector, Image.open(file).convert("RGB"), names, given.threshold) for file in files
    }
    saved = {"model": given.model, "data": given.folder.resolve().name, "classes": list(names.values())}
    given.out.write_text(json.dumps(saved | {"frames": frames}))
