"""TensorFlow Datasets by name, as whole images or as crops from their boxes."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from keras_compnet._core import checks
from keras_compnet._core.types import AnyPath
from keras_compnet._inputs.batches import Batch
from keras_compnet._inputs.image_files import crop_image, decode_image
from keras_compnet.data.splits import Options, Splits, build_splits, progress

Annotation = Mapping[str, np.ndarray]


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
        name: A dataset with `image`, and either `label` or `objects` with `label` and `bbox`. Each box gives one crop.
        split, data_dir: As for `tfds.load`.
        class_names: Selects classes and numbers them.
        keep: Receives the NumPy fields of each object (or example), and returns whether to use it.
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
    features = builder.info.features
    objects = _find_objects(name, features)  # before a download that may take hours
    builder.download_and_prepare()

    features = builder.info.features  # some datasets learn their class names while they are prepared
    known = list((features["objects"] if objects else features)["label"].names)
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
            annotations = _unstack(example["objects"]) if objects else [example]
            chosen = [item for item in annotations if item["label"] in numbers and (keep is None or keep(item))]
            for annotation, crop in _crops(example["image"], chosen, f"example {index} of {name}"):
                count += 1
                yield options.example(crop, numbers[int(annotation["label"])], index)
        if not count:
            raise ValueError(f"Split {split!r} of {name} has no labelled image that `class_names` and `keep` admit.")

    return build_splits(crops(), names, options)


def _find_objects(name: str, features: Mapping) -> bool:
    """Whether the labels are in `objects`, not on the whole image."""
    import tensorflow_datasets as tfds

    fields = dict(features.items())
    inner = dict(fields["objects"].items()) if hasattr(fields.get("objects"), "items") else {}
    objects = "bbox" in inner and "label" in inner
    label = (inner if objects else fields).get("label")
    if not isinstance(fields.get("image"), tfds.features.Image) or not isinstance(label, tfds.features.ClassLabel):
        raise ValueError(
            f"{name} needs the features `image` and either `label` or `objects` with `label` and `bbox`. "
            f"Received: features={sorted(fields)}"
        )
    return objects


def _unstack(objects: Annotation) -> list[Annotation]:
    columns = {field: values for field, values in objects.items() if isinstance(values, np.ndarray)}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _crops(encoded: bytes, annotations: list[Annotation], name: str) -> Iterator[tuple[Annotation, np.ndarray]]:
    if not annotations:
        return
    boxed = "bbox" in annotations[0]
    # These boxes refer to the pixels as stored, since TensorFlow ignores EXIF rotation.
    image = decode_image(io.BytesIO(encoded), name, upright=not boxed)
    for annotation in annotations:
        top, left, bottom, right = (annotation["bbox"] if boxed else (0, 0, 1, 1)) * np.tile(image.shape[:2], 2)
        crop = crop_image(image, (left, top, right, bottom))
        if crop.size:  # detection sets hold a few boxes thinner than a pixel
            yield annotation, crop
