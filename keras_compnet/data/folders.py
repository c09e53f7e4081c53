"""Which files are images, and which class each belongs to."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from PIL import Image

from keras_compnet._inputs.image_files import DECODING_ERRORS, FORMATS, AnyPath, as_list
from keras_compnet.data.files import Entry, from_entries
from keras_compnet.data.splits import Options, Splits

# HEIC and the like cannot be read. They are listed so that they are reported, not passed over.
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".heic", ".heif", ".avif"}
SYSTEM_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"}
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
    """Load `path/<class name>/<images>`.

    Classes are numbered in sorted order. For a test folder pass `class_names=model.class_names`,
    which keeps the model's numbering even if some classes are absent.
    """
    options = Options(image_size, batch_size, validation_split, class_names, seed, keep_aspect)
    return from_entries(_list_classes(Path(path).expanduser()), options, skip_broken)


def find_images(paths_or_folders: AnyPath | Iterable[AnyPath]) -> list[Path]:
    """List the given files, and the images at any depth in the given folders, in sorted order."""
    paths = [Path(path).expanduser() for path in as_list(paths_or_folders)]
    found: list[Path] = []
    for path in paths:
        if path.is_dir():
            found += _images_under(path)
        elif not path.exists():
            raise FileNotFoundError(f"No such file or folder: {path}")
        elif not _is_clutter(path):  # a shell's `*` brings Thumbs.db along
            found.append(path)
    if not found:
        raise ValueError(f"Found no images in {[str(path) for path in paths]}.")
    return found


def _list_classes(root: Path) -> list[Entry]:
    if not root.is_dir():
        kind = NotADirectoryError if root.exists() else FileNotFoundError
        raise kind(f"Expected a folder with one subfolder for each class, but {root} is not a folder.")
    children = _children(root)
    classes = {child: list(_images_under(child)) for child in children if child.is_dir()}
    if not any(classes.values()):
        raise ValueError(f"Found no class folders with images in {root}. Expected {root / 'CLASS' / 'photo.jpg'}.")
    # "train" is also a vehicle, so the name alone does not show that these folders are splits.
    nested = [folder for folder, files in classes.items() if files and all(file.parent != folder for file in files)]
    splits = [folder for folder in nested if folder.name.lower() in SPLIT_NAMES]
    if len(splits) > 1 or (splits and len(classes) == 1):
        raise ValueError(f"{root} holds splits, not classes. Pass one of them: {', '.join(map(str, splits))}.")
    if empty := [folder.name for folder, files in classes.items() if not files]:
        warnings.warn(f"Left out folders of {root} that hold no images: {empty}.", stacklevel=3)
    if loose := [child for child in children if not child.is_dir() and _is_image(child)]:
        warnings.warn(f"Left out {len(loose)} image(s) in no class folder, such as {loose[0]}.", stacklevel=3)
    return [Entry(file, folder.name) for folder, files in classes.items() for file in files]


def _images_under(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    if folder.resolve() in ancestors:  # a link back up the tree
        return
    for child in _children(folder):
        if child.is_dir():
            yield from _images_under(child, (*ancestors, folder.resolve()))
        elif _is_image(child):
            yield child


def _children(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(os.listdir(folder)) if not _is_clutter(Path(name))]


def _is_clutter(path: Path) -> bool:
    return path.name.startswith(".") or path.name.lower() in SYSTEM_NAMES


def _is_image(path: Path) -> bool:
    if path.suffix.lower() in SUFFIXES:
        return True
    if not path.is_file():
        return False
    try:
        Image.open(path, formats=FORMATS).close()
    except DECODING_ERRORS as error:
        return isinstance(error, Image.DecompressionBombError)
    return True
