"""Cut vehicles out of PASCAL VOC with TensorFlow Datasets, train a CompNet and score it under occlusion.

python examples/voc_vehicles.py --out vehicles.keras
"""

import argparse

from keras_compnet import build_compnet
from keras_compnet.data import from_tfds
from keras_compnet.evaluation import evaluate

VEHICLES = ["aeroplane", "bicycle", "bus", "car", "motorbike", "train"]


def is_whole(annotation):
    """A CompNet learns from clean objects. VOC calls an object truncated if its box is not all of it."""
    return not (annotation["is_truncated"] or annotation["is_difficult"])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-dir", help="where TensorFlow Datasets keeps its data")
    parser.add_argument("--backbone", default="ResNet50")
    parser.add_argument("--weights", default="imagenet", help="imagenet, none, or a file of weights")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--kernels", type=int, help="default: the recipe's")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--test-images", type=int, default=200, help="each is scored at every level and kind")
    parser.add_argument("--out", default="vehicles.keras")
    args = parser.parse_args(argv)

    crops = {"data_dir": args.data_dir, "class_names": VEHICLES, "keep": is_whole, "image_size": (args.size, args.size)}
    data = from_tfds("voc/2007", split="train+validation", validation_split=0.1, **crops)
    test = from_tfds("voc/2007", split="test", **crops)

    model = build_compnet(
        args.backbone,
        class_names=data.class_names,
        input_shape=(args.size, args.size, 3),
        weights=None if args.weights == "none" else args.weights,
        num_kernels=args.kernels,
    )
    model.compile()
    model.fit(data.train, validation_data=data.validation, epochs=args.epochs)
    model.save(args.out)
    print(evaluate(model, test.all, max_images=args.test_images))


if __name__ == "__main__":
    main()
