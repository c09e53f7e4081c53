"""A folder with a subfolder for each class."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from keras_compnet._core.types import AnyPath
from keras_compnet._inputs.class_order import composed
from keras_compnet._inputs.listing import images_under, is_image, report_unreadable, visible_children
from keras_compnet.data.files import from_entries
from keras_compnet.data.spelling import check_spelling
from keras_compnet.data.splits import Options, Splits
from keras_compnet.labels.formats.listed import Entry
from keras_compnet.labels.formats.split_names import split_in, split_of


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
    return from_entries(_list_classes(Path(path).expanduser(), options.class_names or []), options, skip_broken)


def _list_classes(root: Path, class_names: Sequence[str]) -> list[Entry]:
    if not root.is_dir():
        kind = NotADirectoryError if root.exists() else FileNotFoundError
        raise kind(f"Expected a folder with one subfolder for each class, but {root} is not a folder.")
    children = visible_children(root)
    others: list[Path] = []
    classes = {child: list(images_under(child, others)) for child in children if child.is_dir()}
    report_unreadable(others)
    if not any(classes.values()):
        raise ValueError(f"Found no class folders with images in {root}. Expected {root / 'CLASS' / 'photo.jpg'}.")
    filled = {folder: files for folder, files in classes.items() if files}
    if not {composed(folder.name) for folder in filled} <= set(map(composed, class_names)):
        _check_not_splits(root, filled)
    if not class_names:
        check_spelling((folder.name, f"{root}: ") for folder in filled)
    if empty := [folder.name for folder, files in classes.items() if not files]:
        warnings.warn(f"Left out folders of {root} that hold no images: {empty}.", stacklevel=3)
    if loose := [child for child in children if not child.is_dir() and is_image(child)]:
        warnings.warn(f"Left out {len(loose)} image(s) in no class folder, such as {loose[0]}.", stacklevel=3)
    return [Entry(file, folder.name) for folder, files in classes.items() for file in files]


def _check_not_splits(root: Path, files: Mapping[Path, list[Path]]) -> None:
    """Checks that the folders are classes. Neither a name ("train" is also a vehicle) nor nesting alone tells."""
    remedy = "list them in `class_names` or --classes"
    inner = {folder: {x.relative_to(folder).parts[0] for x in found} for folder, found in files.items()}
    nested = [folder for folder, found in files.items() if all(file.parent != folder for file in found)]
    splits = [folder for folder in files if split_in(folder.name)]
    several = len({split_in(folder.name) for folder in splits}) > 1
    plain = sum(bool(split_of(folder.name)) for folder in splits) > 1
    nested_splits = set(splits) & set(nested)
    if plain or (several and (nested_splits or len(splits) == len(files))) or (nested_splits and len(files) == 1):
        raise ValueError(
            f"{root} holds splits, not classes. Pass one of them: {', '.join(map(str, splits))}. If they are classes, "
            f"{remedy}."
        )
    grouped = [folder for folder in nested if len(inner[folder]) > 1]
    alike = len(grouped) == len(files) and len(set.intersection(*inner.values())) > 1
    if suspects := grouped if alike else [folder for folder in grouped if folder in splits]:
        warnings.warn(
            f"The classes are taken to be {[folder.name for folder in files][:10]}, but {suspects[0]} holds only the "
            f"folders {sorted(inner[suspects[0]])[:10]}. If those are meant, pass it in place of {root}. "
            f"If the first are, {remedy}.",
            stacklevel=4,
        )
