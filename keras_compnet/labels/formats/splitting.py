"""Which frames are in which split: by a YAML file, or else by lists of frames, or else by names.

No frame is given out both for training and for testing.
"""

import contextlib
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from keras_compnet._inputs.class_order import composed
from keras_compnet._inputs.listing import SUFFIXES, visible_children
from keras_compnet.labels.formats import mot, yolo_settings
from keras_compnet.labels.formats.layouts import FORMATS, LABEL_FOLDER
from keras_compnet.labels.formats.listed import Layout, ListedFrame
from keras_compnet.labels.formats.pairing import IMAGE_FOLDER, Pairing
from keras_compnet.labels.formats.sniffing import LIST, SETTINGS, kind_of
from keras_compnet.labels.formats.split_names import SPLITS, TRAINVAL, split_in, split_of
from keras_compnet.labels.formats.text_files import read_text

_ALL = '`split="all"` or --split all'
_MULTI_IMAGE_FORMATS = "coco", "cvat", "csv"


def _key(name: str) -> tuple[str, ...]:
    """What the paths of an image and of its label file have in common."""
    path = PurePosixPath(composed(name).replace("\\", "/").casefold())
    folders = (
        x for x in path.parts[:-1] if x.strip("./") and not (LABEL_FOLDER.fullmatch(x) or IMAGE_FOLDER.fullmatch(x))
    )
    return *folders, path.stem if path.suffix in (*SUFFIXES, ".txt", ".xml") else path.name


class _Members:
    """The numbers of each split's frames, and the entries that name no frame."""

    def __init__(self, layout: Layout, frames: Sequence[ListedFrame]) -> None:
        self.layout, self.frames = layout, frames
        self.sources = [os.path.abspath(frame.source) for frame in frames]
        self.of: dict[str, set[int]] = defaultdict(set)
        self.unmatched: list[str] = []

    def _under(self, folder: Path) -> list[int]:
        prefix = os.path.join(os.path.abspath(folder), "")
        return [at for at, source in enumerate(self.sources) if source.startswith(prefix)]

    def _name(self, frame: ListedFrame, source: Path, video: Path) -> str:
        if self.layout.format in _MULTI_IMAGE_FORMATS:
            return frame.names[0]
        if frame.time is not None:  # One file holds a whole video.
            return ((video if self.layout.format == "mot" else video.parent) / frame.names[-1]).as_posix()
        return str(source)

    def add_list(self, split: str, path: Path) -> None:
        """Adds the frames that a file lists to `split`. A line matches a frame if either path ends in the other."""
        scope = next((one for one in path.absolute().parents if self._under(one)), self.layout.root)
        # KITTI's test list numbers the frames of testing/, which have no labels, from zero again.
        apart = [x for x in visible_children(scope) if x.is_dir() and split_of(x.name) == split == "test"]
        if self.layout.format == "kitti" and apart and not self._under(apart[0]):
            return
        whole, ends, videos = defaultdict(list), defaultdict(list), defaultdict(set)
        for at in self._under(scope):
            frame, source = self.frames[at], Path(os.path.relpath(self.sources[at], scope))
            video = mot.sequence_of(source) if self.layout.format == "mot" else source.with_suffix("")
            key = _key(self._name(frame, source, video))
            whole[key].append(at)
            for start in range(len(key)):
                ends[key[start:]].append(at)
            if frame.video:
                # A video is named by its label file, or by a folder of its own.
                for name in {video.as_posix(), video.name, video.parent.as_posix()} - {".", ""}:
                    videos[_key(name)].add(at)
        lines = [line.strip().strip('"') for line in read_text(path).splitlines() if line.strip()]
        if all(re.search(r"\s(-1|0|1)$", line) for line in lines) and not any(_key(x) in ends for x in lines):
            lines = [line.rsplit(maxsplit=1)[0] for line in lines]  # This drops VOC's flag for a class.
        # MOTChallenge's lists of videos have a heading.
        for line in lines[bool(videos) and lines[:1] == ["name"] :]:
            if (key := _key(line)) in videos and key not in ends:
                self.of[split] |= videos[key]
                continue
            shorter = (whole[key[start:]] for start in range(1, len(key)) if key[start:] in whole)
            found = whole.get(key) or ends.get(key) or next(shorter, [])
            if len(found) > 1:
                first, second = (self.frames[at].source for at in found[:2])
                raise ValueError(f"{path}: {line!r} could mean {first} or {second}. Give its folder too.")
            self.of[split].update(found)
            # An image without labels shows only background.
            if not found and not os.path.isfile(path.parent / line.replace("\\", "/").removeprefix("data/")):
                self.unmatched.append(f"{path} lists {line!r}")

    def add_settings(self, path: Path) -> None:
        places = yolo_settings.split_places(path)
        for (split, entry), place in places.items():
            if place is None:
                self.unmatched.append(f"{path} lists {entry!r}")
                if any(found for (other, _), found in places.items() if other == split):
                    raise ValueError(f"{self.unmatched[-1]}, which is not there. Correct the entry, or remove it.")
            elif place.is_file():
                self.add_list(split, place)
            else:
                self.of[split].update(at for one in yolo_settings.label_places(place) for at in self._under(one))

    @property
    def rest(self) -> list[int]:
        return sorted(set(range(len(self.frames))).difference(*self.of.values()))


def _named(layout: Layout, folder: Path, file: Path) -> str:
    parts = Path(os.path.relpath(file, folder)).parts
    return split_in(*parts[:-1], file.stem * (layout.format in _MULTI_IMAGE_FORMATS))


def _split_files(layout: Layout, path: Path) -> tuple[list[Path], list[Path]]:
    """The YAML files and the lists that define the splits of `path`. YAML files above it belong to a larger set."""
    inside = [
        x for x in layout.companions if x == path or (path.is_dir() and x.absolute().is_relative_to(path.absolute()))
    ]
    settings = [one for one in inside if kind_of(one) == SETTINGS and yolo_settings.split_places(one)]
    for first, second in zip(settings, settings[1:], strict=False):
        if first.parent == second.parent and yolo_settings.split_places(first) != yolo_settings.split_places(second):
            raise ValueError(f"{first} and {second} give different splits. Pass one of them as the path.")
    return settings, [] if settings else [one for one in layout.companions if kind_of(one) == LIST]


def _members(layout: Layout, frames: Sequence[ListedFrame], settings: list[Path], lists: list[Path]) -> _Members:
    members = _Members(layout, frames)
    for one in settings:
        members.add_settings(one)
    for one in lists:
        members.add_list(split_in(one.stem), one)
    listed = {split for split, numbers in members.of.items() if numbers}
    if members.unmatched and members.rest and (listed or not all(frame.split for frame in frames)):
        raise ValueError(
            f"{members.unmatched[0]}, which has no labels there, while {frames[members.rest[0]].source} is in no "
            f"split. Correct that, or pass {_ALL}."
        )
    # The names of files and folders decide only for the splits that nothing lists.
    for at in members.rest:
        if (split := frames[at].split) and split not in listed:
            members.of[split].add(at)
    if any(members.of.values()) and (rest := members.rest):
        problem = (
            f"{len(rest)} frame(s) are in no split, such as {frames[rest[0]].names[-1]!r} of {frames[rest[0]].source}"
        )
        if not listed:
            raise ValueError(
                f"{problem}, but others are. Name their folder for a split, pass one folder, or pass {_ALL}."
            )
        warnings.warn(f"{problem}. They are left out; {_ALL} takes them too.", stacklevel=1)
    members.of["train"] |= members.of.pop(TRAINVAL, set()) - members.of["valid"]
    return members


def _read(layout: Layout, folder: Path, files: Sequence[Path], by_name: bool) -> Iterator[ListedFrame]:
    for file in files:
        named = _named(layout, folder, file) if by_name else ""
        for frame in FORMATS[layout.format].read(file, layout):
            yield frame if frame.split else frame._replace(split=named)


def _needed(layout: Layout, folder: Path, split: str) -> Sequence[Path]:
    """The files to read for `split`. COCO's training file takes minutes, so it is skipped if the names allow."""
    named = {file: _named(layout, folder, file) for file in layout.files}
    if layout.format != "coco" or layout.companions or not all(named.values()) or TRAINVAL in named.values():
        return layout.files
    wanted = "valid" if split == "test" and split not in named.values() else split
    return [file for file in layout.files if named[file] == wanted] or layout.files


def _by_images(frames: list[ListedFrame], image_of: Pairing) -> list[ListedFrame]:
    """The frames with the splits of their images' folders, only if all have one, since "train" may be a class."""
    named = []
    for frame in frames:
        try:
            split = split_in(*filter(split_of, image_of(frame).parts[-3:-1]))
        except (ValueError, OSError):
            return frames
        if frame.split or not split:
            return frames
        named.append(frame._replace(split=split))
    return named if len({frame.split for frame in named}) > 1 else frames


def frames_of(layout: Layout, image_of: Pairing, path: Path, split: str, or_all: bool) -> list[ListedFrame]:
    """The frames of "all" or of one of `SPLITS`. With `or_all`, a set without splits serves as any split."""
    folder = path if path.is_dir() else path.parent
    single = layout.files == [path]
    files = layout.files if single else _needed(layout, folder, split)
    frames = _by_images(list(_read(layout, folder, files, not single)), image_of)
    try:
        with warnings.catch_warnings(action="ignore") if split == "all" else contextlib.nullcontext():
            members = _members(layout, frames, *_split_files(layout, path))
    except ValueError:
        if split != "all":
            raise
        members = _Members(layout, frames)  # All frames are taken, so inconsistent splits do not matter.
    present = [name for name in SPLITS if members.of[name]]
    split_at = {at: name for name in present[::-1] for at in members.of[name]}
    frames = [frame._replace(split=split_at.get(at, "")) for at, frame in enumerate(frames)]
    if split == "all":
        return frames
    if not present:
        own = split_in(*filter(split_of, path.absolute().parts[-3:]), path.stem * path.is_file())
        if or_all or split == "train" or own in ("valid", "test"):
            return frames
        raise ValueError(f"{path} has no splits that could be told apart, so it has no {split} split. Pass {_ALL}.")
    chosen = members.of[split] or members.of["valid" if split == "test" else split]
    if not chosen:
        cause = f" {members.unmatched[0]}, which has no labels there." if members.unmatched else ""
        raise ValueError(
            f"{path} has labels for a {' and a '.join(present)} split alone.{cause} Set `split` or --split."
        )
    if shared := members.of["train"] & (members.of["valid"] | members.of["test"] if split == "train" else chosen):
        problem = f"{len(shared)} training frame(s) of {path} are held out too, such as {frames[min(shared)].source}."
        if split != "train":
            raise ValueError(f"{problem} Keep each in one split, or pass {_ALL}.")
        warnings.warn(problem, stacklevel=1)
    return [frames[at] for at in sorted(chosen)]
