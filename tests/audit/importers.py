"""Prints what Datumaro and FiftyOne read from a copy with doubts. It runs in an environment that has both."""

import json
import shutil
import sys
from pathlib import Path

NAMES = "doubt", "doubt_score", "suggestion"


def by_datumaro(labels, images):
    """It wants the images where CVAT's own archives have them."""
    import datumaro

    is_coco = labels.suffix == ".json"
    shutil.copytree(images, labels.parents[1] / "images/default" if is_coco else labels.parent / "images")
    dataset = datumaro.Dataset.import_from(str(labels), "coco_instances" if is_coco else "cvat")
    classes = dataset.categories()[datumaro.AnnotationType.label]
    for item in dataset:
        for one in item.annotations:
            if one.type == datumaro.AnnotationType.bbox and not one.attributes.get("outside"):
                yield classes[one.label].name, *map(one.attributes.get, NAMES)


def by_fiftyone(labels, images):
    import fiftyone

    kind = fiftyone.types.COCODetectionDataset if labels.suffix == ".json" else fiftyone.types.CVATImageDataset
    for sample in fiftyone.Dataset.from_dir(dataset_type=kind, labels_path=str(labels), data_path=str(images)):
        for one in sample.detections.detections if sample.detections else ():
            yield one.label, *(getattr(one, name, None) for name in NAMES)


if __name__ == "__main__":
    reader, labels, images = sys.argv[1:]
    rows = list(globals()[f"by_{reader}"](Path(labels), Path(images)))
    print(f"\n{json.dumps(rows)}")
