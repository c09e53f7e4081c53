"""Which files are images."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from PIL import Image

from keras_compnet._core.types import AnyPath
from keras_compnet._inputs.image_files import DECODING_ERRORS, FORMATS, as_list

# HEIC and the like cannot be read. They are listed so that they are reported, not passed over.
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".heic", ".heif", ".avif"}
SYSTEM_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"}
# These files often lie among photos and are never images. Any other unreadable file is reported.
_NOTES = re.compile(
    r"(readme|licen[sc]e).*|.*\.(txt|md|csv|tsv|json|xml|ya?ml|xmp|aae|ini|log|html?|names|py|ipynb|keras|h5|onnx|tflite)",
    re.I,
)
# The pictures that the command line writes: their names, and the "Software" entry of their metadata.
_RESULT_NAME, RESULT_SOFTWARE = re.compile(r".*-(overlay|mask-\d+)(-\d+)?\.png"), "keras_compnet"


def find_images(paths_or_folders: AnyPath | Iterable[AnyPath]) -> list[Path]:
    """List image files. Hidden and system files are left out, and so are the pictures that `predict` writes.

    Args:
        paths_or_folders: One or several files, or folders to search at any depth.

    Returns:
        The paths, sorted within each folder.

    >>> len(find_images(["photos/boat", "photos/bus/1.png"]))
    17
    """
    paths = [Path(path).expanduser() for path in as_list(paths_or_folders)]
    found: list[Path] = []
    others: list[Path] = []
    for path in paths:
        if path.is_dir():
            found += images_under(path, others)
        elif not path.exists():
            raise FileNotFoundError(f"No such file or folder: {path}")
        elif not is_clutter(path) and not _is_result(path):  # a shell's `*` brings Thumbs.db along
            found.append(path)
    report_unreadable(others)
    if not found:
        raise ValueError(f"Found no images in {[str(path) for path in paths]}.")
    return found


def images_under(folder: Path, others: list[Path] | None = None, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The images under `folder`, at any depth. Files that are not images are added to `others`."""
    if folder.resolve() in ancestors:  # A symbolic link leads back up the tree.
        return
    for child in visible_children(folder):
        if child.is_dir():
            yield from images_under(child, others, (*ancestors, folder.resolve()))
        elif is_image(child):
            yield child
        elif others is not None and not _is_result(child):
            others.append(child)


def report_unreadable(others: Sequence[Path]) -> None:
    if files := [path for path in others if not _NOTES.fullmatch(path.name)]:
        kinds = Counter(path.suffix or "without a suffix" for path in files).most_common(8)
        warnings.warn(
            f"Left out {len(files)} file(s) in formats that cannot be read "
            f"({', '.join(f'{count} {suffix}' for suffix, count in kinds)}), such as {files[0]}. If they are photos, "
            "convert them to JPEG or PNG.",
            stacklevel=3,
        )


def visible_children(folder: Path) -> list[Path]:
    return [folder / name for name in sorted(os.listdir(folder)) if not is_clutter(Path(name))]


def is_clutter(path: Path) -> bool:
    return path.name.startswith(".") or path.name.lower() in SYSTEM_NAMES


def _is_result(path: Path) -> bool:
    if not _RESULT_NAME.fullmatch(path.name):
        return False
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return image.info.get("Software", "").startswith((RESULT_SOFTWARE, "Matplotlib"))
    except DECODING_ERRORS:
        return False


def is_image(path: Path) -> bool:
    if path.suffix.lower() in SUFFIXES:
        return not _is_result(path)
    if not path.is_file():
        return False
    try:
        Image.open(path, formats=FORMATS).close()
    except DECODING_ERRORS as error:
        return isinstance(error, Image.DecompressionBombError)
    return True
