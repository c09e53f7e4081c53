"""The experiment of Kortylewski et al. (CVPR 2020): VGG16 CompNets on the authors' occluded vehicles.

    python examples/paper_benchmark.py DATA --out results.json

It trains recipe="paper" on pool4, pool5 and both, and prints each test set's accuracy and, for PASCAL3D+, the map's
AUROC. The PASCAL3D+ model learns 12 classes and is tested on the 6 vehicles; the COCO model learns clean vehicles.

DATA holds two folders, laid out as https://github.com/AdamKortylewski/CompositionalNets reads them:

                    list, one id a line          images
    pascal3d+_occ/
      training      {class}_imagenet_train.txt   TRAINING_DATA/{class}_imagenet/{id}.JPEG
      test          {class}_imagenet_occ.txt     {class}LEVEL{LEVEL}{KIND}/{id}.JPEG
      masks         the same                     {class}LEVEL{LEVEL}_mask/{id}.JPEG, or _mask_object/ for objects
    coco_occ/
      clean         {class}_ZERO_train.txt       {class}_zero/{id}.jpg
                    {class}_ZERO_test.txt
      occluded      {class}_{LEVEL}.txt          {class}_occ/{id}.jpg

LEVEL is ZERO, ONE, FIVE or NINE, reported as L0 to L3. KIND is _white, _noise, _texture, or empty for objects. At ZERO
there is no KIND, and the id loses its last two characters. In a mask, white is hidden.

Three differences from the authors' code can move the figures. Images are stretched to a square, where they scale the
short side to 224. The occluder model is fitted on generated images, where they use background photos. The AUROC
covers the whole crop, at every eighth pixel, where they also use the object's mask.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.metrics import roc_auc_score

from keras_compnet import build_compnet
from keras_compnet.data import load_images

VEHICLES = ["aeroplane", "bicycle", "bus", "car", "motorbike", "train"]
OTHER_CLASSES = ["boat", "bottle", "chair", "diningtable", "sofa", "tvmonitor"]
LEVELS = {"L1": "ONE", "L2": "FIVE", "L3": "NINE"}
KINDS = {"white": "_white", "noise": "_noise", "texture": "_texture", "object": ""}
LAYERS = {"pool4": ["block4_pool"], "pool5": ["block5_pool"], "both": ["block4_pool", "block5_pool"]}
CHUNK = 256  # test images in memory at once
MASK_STRIDE = 8  # a full set has too many pixels to rank them all


class Item(NamedTuple):
    image: Path
    label: int
    mask: Path | None = None


def read_ids(path):
    return path.read_text(encoding="utf-8-sig").split()


def read_test_ids(path):
    """As with the authors' loader, a class may have no list for a test set."""
    if path.exists():
        return read_ids(path)
    print(f"No list {path}; its class is left out of that set.", file=sys.stderr)
    return []


def pascal_sets(data):
    """Return the class names, the training items and the items of each test set."""
    root, names = data / "pascal3d+_occ", VEHICLES + OTHER_CLASSES
    train = [
        Item(root / f"TRAINING_DATA/{name}_imagenet/{image_id}.JPEG", label)
        for label, name in enumerate(names)
        for image_id in read_ids(root / f"{name}_imagenet_train.txt")
    ]
    listed = [
        (label, name, image_id)
        for label, name in enumerate(VEHICLES)
        for image_id in read_test_ids(root / f"{name}_imagenet_occ.txt")
    ]
    tests = {"L0": [Item(root / f"{name}LEVELZERO/{image_id[:-2]}.JPEG", label) for label, name, image_id in listed]}
    for level, word in LEVELS.items():
        for kind, suffix in KINDS.items():
            masks = "_mask_object" if kind == "object" else "_mask"
            tests[f"{level} {kind}"] = [
                Item(
                    root / f"{name}LEVEL{word}{suffix}/{image_id}.JPEG",
                    label,
                    root / f"{name}LEVEL{word}{masks}/{image_id}.JPEG",
                )
                for label, name, image_id in listed
            ]
    return names, train, tests


def coco_sets(data):
    root = data / "coco_occ"

    def items(read, listing, folder):
        return [
            Item(root / f"{name}_{folder}/{image_id}.jpg", label)
            for label, name in enumerate(VEHICLES)
            for image_id in read(root / f"{name}_{listing}.txt")
        ]

    train = items(read_ids, "ZERO_train", "zero")
    tests = {"L0": items(read_test_ids, "ZERO_test", "zero")}
    return VEHICLES, train, tests | {level: items(read_test_ids, word, "occ") for level, word in LEVELS.items()}


DATASETS = {"pascal": pascal_sets, "coco": coco_sets}


def score(model, items):
    """Accuracy and, where the set has masks, the AUROC of the occlusion map."""
    size, correct, hidden, predicted = model.image_shape[:2], 0, [], []
    for start in range(0, len(items), CHUNK):
        images, labels, masks = zip(*items[start : start + CHUNK], strict=True)
        explanation = model.explain(load_images(images, size))
        correct += int(np.sum(explanation.labels == labels))
        if masks[0]:
            grid = np.s_[:, MASK_STRIDE // 2 :: MASK_STRIDE, MASK_STRIDE // 2 :: MASK_STRIDE]
            hidden.append(load_images(masks, size)[..., 0][grid].ravel() > 127)
            predicted.append(explanation.occlusion[grid].ravel())
    result = {"images": len(items), "accuracy": correct / len(items)}
    if hidden and 0 < np.concatenate(hidden).mean() < 1:
        result["auroc"] = float(roc_auc_score(np.concatenate(hidden), np.concatenate(predicted)))
    return result


def run(names, train, tests, args):
    """Yield the scores on each test set, for each choice of feature layers."""
    images = load_images([item.image for item in train], (args.size, args.size))
    labels = np.array([item.label for item in train])
    for layers in args.layers:
        model = build_compnet(
            "VGG16",
            class_names=names,
            input_shape=images.shape[1:],
            weights=None if args.weights == "none" else args.weights,
            feature_layers=LAYERS[layers],
            recipe=args.recipe,
            num_kernels=args.kernels,
        )
        model.adapt(images, labels, verbose=args.verbose)
        if args.epochs:
            model.compile()
            model.fit(images, labels, epochs=args.epochs, verbose=args.verbose)
        yield layers, {name: score(model, items) for name, items in tests.items() if items}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--datasets", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--recipe", choices=["paper", "default"], default="paper")
    parser.add_argument("--weights", default="imagenet", help="imagenet, none, or a file of VGG16 weights")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--kernels", type=int, help="default: the recipe's")
    parser.add_argument("--epochs", type=int, default=50, help="0 stops after the closed-form fit")
    parser.add_argument("--verbose", type=int, default=1)
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    args = parser.parse_args(argv)

    # Find a gap in the data now, not after hours of training.
    try:
        sets = {dataset: DATASETS[dataset](args.data) for dataset in args.datasets}
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing. docs/data.md gives the layout.")
    for dataset, (_, train, tests) in sets.items():
        if not any(tests.values()):
            parser.error(f"{dataset} lists no test images. docs/data.md gives the layout.")
        for item in (item for items in (train, *tests.values()) for item in items):
            for path in (item.image, item.mask):
                if path and not path.is_file():
                    parser.error(f"{path} is listed but missing.")
    if args.out and not args.out.parent.is_dir():
        parser.error(f"The folder {args.out.parent} does not exist.")

    results = {}
    for dataset, (names, train, tests) in sets.items():
        for layers, scores in run(names, train, tests, args):
            results.setdefault(dataset, {})[layers] = scores
            print(f"\n{dataset}, {layers}\n{'set':<12}{'images':>7}{'accuracy':>10}{'AUROC':>7}")
            for name, result in scores.items():
                auroc = f"{result['auroc']:7.3f}" if "auroc" in result else ""
                print(f"{name:<12}{result['images']:>7}{result['accuracy']:>10.1%}{auroc}")
            print(f"{'mean':<19}{np.mean([result['accuracy'] for result in scores.values()]):>10.1%}")
    if args.out:
        args.out.write_text(json.dumps(results, indent=2), encoding="utf-8")


if __name__ == "__main__":
    main()
