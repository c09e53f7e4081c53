"""A folder with a subfolder for each class."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from keras_compnet._core.types import AnyPath
from keras_compnet._inputs.listing import images_under, is_image, visible_children
from keras_compnet.data.files import Entry, from_entries
from keras_compnet.data.splits import Options, Splits

SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation"}


def from_folder(
    path: AnyPath,
    *,
    image_size: Sequence[int] = (224, 224),
    keep_aspect: bool = False,
    batch_size: int = 32,
    validation_split: float = 0.0,
    class_names: Sequence[str] | None = None,
    seed: int = 0,
    skip_broken: bool = False,
) -> Splits:
    """Load a folder with a subfolder of images for each class.

    Args:
        path: The folder.
        image_size: `(height, width)` that images are stretched to.
        keep_aspect: Pad images to that size and do not stretch them, for a model built with `keep_aspect=True`.
        batch_size: Images in a batch.
        validation_split: The share of each class to hold out.
        class_names: Numbers the classes, which are otherwise sorted. For a test folder pass `model.class_names`,
            which keeps the model's numbering even if some classes are absent.
        seed: Seeds the split and the shuffling.
        skip_broken: Warn of unreadable files and go on without them.

    Returns:
        `Splits`, with the datasets and the class names.

    >>> splits = from_folder("photos", image_size=(32, 32), validation_split=0.25)
    >>> splits.class_names, [len(labels) for _, labels in splits.validation]
    (['boat', 'bus', 'car'], [12])
    """
    options = Options(image_size, batch_size, validation_split, class_names, seed, keep_aspect)
    return from_entries(_list_classes(Path(path).expanduser()), options, skip_broken)


def _list_classes(root: Path) -> list[Entry]:
    if not root.is_dir():
        kind = NotADirectoryError if root.exists() else FileNotFoundError
        raise kind(f"Expected a folder with one subfolder for each class, but {root} is not a folder.")
    children = visible_children(root)
    classes = {child: list(images_under(child)) for child in children if child.is_dir()}
    if not any(classes.values()):
        raise ValueError(f"Found no class folders with images in {root}. Expected {root / 'CLASS' / 'photo.jpg'}.")
    # "train" is also a vehicle, so the name alone does not show that these folders are splits.
    nested = [folder for folder, files in classes.items() if files and all(file.parent != folder for file in files)]
    splits = [folder for folder in nested if folder.name.lower() in SPLIT_NAMES]
    if len(splits) > 1 or (splits and len(classes) == 1):
        raise ValueError(f"{root} holds splits, not classes. Pass one of them: {', '.join(map(str, splits))}.")
    if empty := [folder.name for folder, files in classes.items() if not files]:
        warnings.warn(f"Left out folders of {root} that hold no images: {empty}.", stacklevel=3)
    if loose := [child for child in children if not child.is_dir() and is_image(child)]:
        warnings.warn(f"Left out {len(loose)} image(s) in no class folder, such as {loose[0]}.", stacklevel=3)
    return [Entry(file, folder.name) for folder, files in classes.items() for file in files]
