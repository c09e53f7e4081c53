"""Which files are images."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from PIL import Image

from keras_compnet._core.types import AnyPath
from keras_compnet._inputs.image_files import DECODING_ERRORS, FORMATS, as_list

# HEIC and the like cannot be read. They are listed so that they are reported, not passed over.
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".heic", ".heif", ".avif"}
SYSTEM_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"}


def find_images(paths_or_folders: AnyPath | Iterable[AnyPath]) -> list[Path]:
    """List image files. Hidden and system files are left out.

    Args:
        paths_or_folders: One or several files, or folders to search at any depth.

    Returns:
        The paths, sorted within each folder.

    >>> len(find_images(["photos/boat", "photos/bus/1.png"]))
    17
    """
    paths = [Path(path).expanduser() for path in as_list(paths_or_folders)]
    found: list[Path] = []
    for path in paths:
        if path.is_dir():
            found += images_under(path)
        elif not path.exists():
            raise FileNotFoundError(f"No such file or folder: {path}")
        elif not _is_clutter(path):  # a shell's `*` brings Thumbs.db along
            found.append(path)
    if not found:
        raise ValueError(f"Found no images in {[str(path) for path in paths]}.")
    return found


def images_under(folder: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    if folder.resolve() in ancestors:  # a link back up the tree
        return
    for child in visible_children(folder):
        if child.is_dir():
            yield from images_under(child, (*ancestors, folder.resolve()))
        elif is_image(child):
            yield child


def visible_children(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(os.listdir(folder)) if not _is_clutter(Path(name))]


def _is_clutter(path: Path) -> bool:
    return path.name.startswith(".") or path.name.lower() in SYSTEM_NAMES


def is_image(path: Path) -> bool:
    if path.suffix.lower() in SUFFIXES:
        return True
    if not path.is_file():
        return False
    try:
        Image.open(path, formats=FORMATS).close()
    except DECODING_ERRORS as error:
        return isinstance(error, Image.DecompressionBombError)
    return True
