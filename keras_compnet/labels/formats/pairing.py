"""Finds the image that a label file means."""

import functools
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from keras_compnet._inputs.class_order import composed
from keras_compnet._inputs.listing import SUFFIXES, images_under, visible_children
from keras_compnet.labels.formats import mot, values
from keras_compnet.labels.formats.layouts import LABEL_FOLDER
from keras_compnet.labels.formats.listed import Clip, Layout, ListedFrame
from keras_compnet.labels.formats.split_names import TRAINVAL, split_in, split_of

IMAGE_FOLDER = re.compile(r"images?|image_0?2|jpegimages|imgs?", re.I)
# Folders with these names hold masks or other pictures that are named like the frames.
_NOT_FRAMES = re.compile(r"segment|mask|depth|semantic|instance|^image_0?[013]$|^(labels?|annotations?)$", re.I)


def _image_folders(parent: Path) -> list[Path]:
    return [one for one in visible_children(parent) if IMAGE_FOLDER.fullmatch(one.name)] if parent.is_dir() else []


def _usual_folders(labels: Path, stem: str) -> Iterator[Path]:
    """Where tools put the images of the label files in `labels`. COCO's "instances_val2017" names its folder."""
    split, parts = stem.rpartition("_")[2], labels.absolute().parts
    homes = [labels, *_image_folders(labels), labels / "data"]
    if found := [at for at, part in enumerate(parts) if LABEL_FOLDER.fullmatch(part)]:
        parent, below = Path(*parts[: found[-1]]), Path(*parts[found[-1] + 1 :])
        homes += [one / below for one in (*_image_folders(parent), parent)]
    for home in homes:
        yield from (home / split, home)


class Pairing:
    def __init__(self, layout: Layout, images: Path | None) -> None:
        if images is not None and not images.is_dir():
            raise FileNotFoundError(f"`images` must be the folder of the frames. Received: images={images}")
        self.layout, self.images = layout, images
        self.folders, self.index = functools.cache(self._folders), functools.cache(self._index)
        self.in_order = functools.cache(self._in_order)

    def _folders(self, labels: Path, stem: str) -> list[Path]:
        if self.images is None:
            folders = list(_usual_folders(labels, stem))
        else:
            # The folder of images may be laid out like the labels, or be the data set that the labels were copied from.
            below = Path(os.path.relpath(labels, self.layout.root))
            inner = [part for part in below.parts if not LABEL_FOLDER.fullmatch(part)]
            guesses = [*_usual_folders(self.images / below, stem), self.images.joinpath(*inner), self.images]
            folders = [one for one in guesses if one.absolute().is_relative_to(self.images.absolute())]
        return [one for one in dict.fromkeys(folders) if one.is_dir()]

    def _index(self, folder: Path, deep: bool) -> dict[str, list[Path]]:
        """Images by name and by stem, in lower case."""
        found = defaultdict(list)
        for path in images_under(folder) if deep else (x for x in folder.iterdir() if x.suffix.lower() in SUFFIXES):
            for key in {composed(path.name).lower(), composed(path.stem).lower()}:
                found[key].append(path)
        return found

    def _in_order(self, source: Path, subset: str, clip: Clip) -> list[Path] | None:
        """The images of a CVAT video by their order, unless they are numbered as CVAT numbers them."""
        folders = self.folders(source.parent, "")
        first, second = (f"frame_{clip.first + at:06d}" for at in (0, 1))
        if any(first in self.index(folder, True) for folder in folders):
            return None
        for folder in filter(Path.is_dir, (one / below for below in (subset, "") for one in folders)):
            images = sorted({one for named in self.index(folder, False).values() for one in named})
            by_number = sorted(images, key=lambda one: values.natural_key(one.name))
            if len(images) == clip.length and images == by_number:
                return images
            if len(images) == clip.length or second in self.index(folder, False):
                raise ValueError(
                    f"{source} gives its frames by number, from 0, and it is not clear which images in {folder} those "
                    f'are. Name the first one {first}, and so on, or export the labels as "CVAT for images".'
                )
        return None

    def __call__(self, frame: ListedFrame) -> Path:
        labels = mot.sequence_of(frame.source) if self.layout.format == "mot" else frame.source.parent
        folders = self.folders(labels, frame.source.stem * (self.layout.format == "coco"))
        names = [PurePosixPath(composed(name.replace("\\", "/"))) for name in frame.names]
        if frame.clip and (images := self.in_order(frame.source, str(names[0].parent), frame.clip)):
            place, between = divmod((frame.time or 0) - frame.clip.first, frame.clip.step)
            if not between and 0 <= place < len(images):
                return images[place]
        # The second pass searches subfolders, since the file may give a path of the machine that it was made on.
        for deep, name, folder in itertools.product((False, True), names, folders):
            if not deep and (folder / name).is_file():
                return folder / name
            near = folder / name.parent if not deep and (folder / name.parent).is_dir() else folder
            found = self.index(near, deep).get(name.name.lower(), [])
            found = [one for one in found if near != folder or self._may_be(one, folder, name, frame)]
            for keep in (lambda x: composed(x.stem) in (name.name, name.stem), lambda x: x.name == names[-1].name):  # noqa: B023
                found = list(filter(keep, found)) or found
            if len(found) > 1:
                raise ValueError(f"{frame.source}: {str(name)!r} could be {found[0]} or {found[1]}. Rename one.")
            if found:
                return found[0]
        raise FileNotFoundError(
            f"{frame.source}: found no image {frame.names[-1]!r} in {[str(one) for one in folders]}. Name the frames' "
            "folder with `images` or --frames."
            + " A video must be saved as images." * bool(frame.video)
            + ' For a task of photos, export the labels as "CVAT for images".' * bool(frame.clip)
        )

    def _may_be(self, path: Path, folder: Path, name: PurePosixPath, frame: ListedFrame) -> bool:
        """Whether `path` may be the image, and not a mask or a file of that name from another camera or split."""
        below = [composed(part) for part in path.relative_to(folder).parts[:-1]]
        if any(ours != theirs for ours, theirs in zip(below[::-1], name.parts[-2::-1], strict=False)):
            return False
        if any(_NOT_FRAMES.search(part) and part not in name.parts for part in below):
            return False
        stem = frame.source.stem * (self.layout.format == "coco")
        own = split_in(*filter(split_of, frame.source.absolute().parts[-3:-1]), stem)
        held_out = {split in ("valid", "test") for split in (own, *map(split_of, below)) if split not in ("", TRAINVAL)}
        return not own or len(held_out) < 2
