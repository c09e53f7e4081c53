"""TensorFlow Datasets by name, as whole images or as crops from their boxes."""

import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_compnet._core import checks
from keras_compnet._core.types import AnyPath
from keras_compnet._inputs.image_files import crop_image, decode_oriented
from keras_compnet.data.splits import Options, Splits, build_splits, progress
from keras_compnet.structures.batches import Batch

Annotation = Mapping[str, Any]
_CROWD_FIELDS = ("is_crowd", "iscrowd", "is_group_of")


class _Fields(NamedTuple):
    objects: str | None  # the feature that lists an example's boxes
    label: str
    label_of_objects: bool  # False if the label belongs to the whole example


def from_tfds(
    name: str,
    *,
    split: str = "train",
    data_dir: AnyPath | None = None,
    image_size: Sequence[int] = (224, 224),
    keep_aspect: bool = False,
    batch_size: int = 32,
    validation_split: float = 0.0,
    class_names: Sequence[str] | None = None,
    seed: int = 0,
    keep: Callable[[Annotation], bool] | None = None,
) -> Splits:
    """Load a split of a TensorFlow dataset, downloading it first if `data_dir` lacks it.

    Args:
        name: A dataset with `image`, and a class label. Each `bbox` gives one crop, unless it holds a crowd.
        split, data_dir: As for `tfds.load`.
        class_names: Selects classes and numbers them.
        keep: Receives the NumPy fields of each object, with those of its example, and returns whether to use it.
        image_size, keep_aspect, batch_size, validation_split, seed: As for `from_folder`.

    Returns:
        `Splits`. Crops of one photo stay on one side of the split.

    >>> voc = from_tfds("voc", data_dir="tfds", class_names=["car", "bus"], keep=lambda box: not box["is_difficult"])
    >>> voc.class_names
    ['car', 'bus']
    """
    import tensorflow_datasets as tfds

    options = Options(image_size, batch_size, validation_split, class_names, seed, keep_aspect)
    builder = tfds.builder(name, data_dir=data_dir)
    fields = _find_fields(name, builder.info.features)  # before a download that may take hours
    builder.download_and_prepare()

    features = builder.info.features  # some datasets learn their class names while they are prepared
    known = list((features[fields.objects] if fields.label_of_objects else features)[fields.label].names)
    names = options.class_names or known
    for wanted in names:
        if wanted not in known:
            raise ValueError(f"{name} has no class {wanted!r}. {checks.suggestion(wanted, known)}Its classes: {known}")
    numbers = {known.index(wanted): number for number, wanted in enumerate(names)}
    # Pillow decodes, because TensorFlow's JPEG decoder gives other pixels than `read_image` does.
    examples = builder.as_dataset(split=split, decoders={"image": tfds.decode.SkipDecoding()})

    def crops() -> Iterator[Batch]:
        count = 0
        for index, example in enumerate(progress(tfds.as_numpy(examples), len(examples))):
            wanted = (item for item in _annotations(example, fields.objects) if item[fields.label] in numbers)
            chosen = [item for item in wanted if not _is_crowd(item) and (keep is None or keep(item))]
            # The KITTI builder measures boxes from the bottom of the image.
            upside_down = builder.name == "kitti"
            for annotation, crop in _crops(example["image"], chosen, f"example {index} of {name}", upside_down):
                count += 1
                yield options.example(crop, numbers[int(annotation[fields.label])], index)
        if not count:
            raise ValueError(f"Split {split!r} of {name} has no labelled image that `class_names` and `keep` admit.")

    return build_splits(crops(), names, options)


def _find_fields(name: str, features: Mapping) -> _Fields:
    import tensorflow_datasets as tfds

    def members(feature: Any) -> dict:
        return dict(feature.items()) if hasattr(feature, "items") else {}

    def label_in(group: Mapping) -> str | None:
        labels = [key for key, one in group.items() if isinstance(one, tfds.features.ClassLabel)]
        usual = [key for key in ("label", "type", "category") if key in labels]
        return usual[0] if usual else labels[0] if len(labels) == 1 else None

    def holds_boxes(feature: Any) -> bool:
        inner = members(feature).values() or ([feature.feature] if hasattr(feature, "feature") else [])
        return isinstance(feature, tfds.features.BBoxFeature) or any(map(holds_boxes, inner))

    top = members(features)
    groups = [key for key, one in top.items() if "bbox" in members(one) and (key == "objects" or "label" not in top)]
    objects = "objects" if "objects" in groups else groups[0] if len(groups) == 1 else None
    inner = members(top[objects]) if objects else {}
    # An object's only class label may be its pose, so the example's `label` takes precedence.
    own = label_in(inner) if "label" in inner or "label" not in top else None
    label = own or label_in(top)
    if not isinstance(top.get("image"), tfds.features.Image) or label is None:
        raise ValueError(
            f"{name} needs the features `image` and a class `label`, of the example or of each of its `objects`. "
            f"Received: features={sorted(top)}"
        )
    if not objects and "bbox" not in top and (unused := [key for key, one in top.items() if holds_boxes(one)]):
        warnings.warn(
            f"Whole images are used, since the boxes {unused} of {name} are not in a field `bbox` of the example or of "
            "its `objects`. To train on them, list them in a table for `from_csv`.",
            stacklevel=3,
        )
    return _Fields(objects, label, own is not None)


def _annotations(example: Annotation, objects: str | None) -> list[Annotation]:
    def row(values: Any, index: int) -> Any:
        if isinstance(values, Mapping):
            return {field: row(inner, index) for field, inner in values.items()}
        # Lists of different lengths stay ragged tensors.
        return values[index].numpy() if hasattr(values, "numpy") else values[index]

    if objects is None:
        return [example]
    return [{**example, **row(example[objects], index)} for index in range(len(example[objects]["bbox"]))]


def _is_crowd(annotation: Annotation) -> bool:
    return any(np.all(annotation.get(field) == 1) for field in _CROWD_FIELDS)


def _crops(
    encoded: bytes, annotations: list[Annotation], name: str, upside_down: bool
) -> Iterator[tuple[Annotation, np.ndarray]]:
    if not annotations:
        return
    boxed = "bbox" in annotations[0]
    # These boxes refer to the pixels as stored, since TensorFlow ignores EXIF rotation.
    image, _ = decode_oriented(io.BytesIO(encoded), name, upright=not boxed)
    for annotation in annotations:
        top, left, bottom, right = (annotation["bbox"] if boxed else (0, 0, 1, 1)) * np.tile(image.shape[:2], 2)
        if upside_down:
            top, bottom = len(image) - bottom, len(image) - top
        crop = crop_image(image, (left, top, right, bottom))
        if crop.size:  # detection sets hold a few boxes thinner than a pixel
            yield annotation, crop
