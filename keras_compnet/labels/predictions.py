"""Another detector's output: COCO results, YOLO's saved predictions, or a tracker's MOT text.

The imports are relative, here and in what is imported, so that the command can read a file before it loads Keras.
"""

import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..structures.frames import UNGRADED, UNTRACKED, Frame
from .formats import mot, values
from .formats.listed import ListedBox
from .formats.text_files import read_json, rows_of

Keyed = Iterator[tuple[object, ListedBox]]  # each box with what the file calls its frame
_FORMS = "COCO results (.json), a folder of YOLO's .txt files, or MOT text (.txt)"


class Predictions(NamedTuple):
    path: Path
    format: str  # "coco", "yolo" or "mot"
    frames: Mapping[str, Sequence[ListedBox]]  # by image id, file stem or frame number. Labels are class numbers

    @property
    def tracked(self) -> bool:
        return any(box.track != UNTRACKED for boxes in self.frames.values() for box in boxes)

    def of_video(self, video: Path) -> dict[int, Sequence[ListedBox]]:
        """The boxes by the number of the frame, from 1."""
        frames = self.frames
        if self.format == "yolo":  # It writes NAME_1.txt and so on, for all videos into one folder.
            named = (re.fullmatch(rf"{re.escape(_key(video.stem))}_(\d+)", key) for key in frames)
            frames = {one[1]: frames[one[0]] for one in named if one}
        if not frames or not all(map(str.isdecimal, frames)):
            wanted = f"files named like {video.stem}_1.txt" if self.format == "yolo" else "frame numbers as `image_id`"
            raise ValueError(f"For {video}, {self.path} must have {wanted}. Received: {[*self.frames][:3]}")
        shift = 0 in map(int, frames)
        return {int(key) + shift: boxes for key, boxes in frames.items()}

    def of_images(self, paths: Sequence[Path], image_ids: Sequence[str] = ()) -> list[Sequence[ListedBox]]:
        """The boxes of each image. `paths` are in the clip's order, and `image_ids` are a COCO annotation file's."""
        stems = [_key(path.stem) for path in paths]
        numbers = [_key((re.findall(r"\d+", stem) or [""])[-1]) for stem in stems]
        if self.format == "mot":
            # MOT counts from 1 even where the images' names count from 0.
            by_name = self.frames.keys() <= {*numbers} and ("0" in self.frames or "0" not in numbers)
            keys = numbers if by_name else [str(at + ("0" not in self.frames)) for at in range(len(paths))]
        elif self.format == "coco":
            names = [_key(path.name) for path in paths]
            namings = [[*map(_key, image_ids)], stems, names] if image_ids else [stems, names, numbers]
            keys = max(namings, key=lambda naming: len(self.frames.keys() & {*naming}))
        else:
            keys = stems
        if shared := [key for key, count in Counter(keys).items() if count > 1 and key in self.frames]:
            one, other = [path for path, key in zip(paths, keys, strict=True) if key == shared[0]][:2]
            raise ValueError(f"{self.path}: {shared[0]!r} could be {one} or {other}. Pass one folder at a time.")
        self._check_all_used(keys, certain=self.format == "yolo" or bool(image_ids))
        return [self.frames.get(key, ()) for key in keys]

    def _check_all_used(self, keys: Sequence[str], certain: bool) -> None:
        if not (strays := sorted(self.frames.keys() - {*keys}, key=values.natural_key)):
            return
        message = (
            f"{self.path} has boxes for {len(strays)} frame(s) that are not among the images, such as {strays[0]}."
        )
        # Numbers that are left over on both sides suggest that they count something else.
        doubtful = not certain and (self.format == "mot" or not self.frames.keys() >= {*keys})
        if doubtful or len(strays) == len(self.frames):
            remedy = ", or the COCO annotation file that has these ids" * (self.format == "coco")
            raise ValueError(f"{message} Pass all the images that the detector saw{remedy}.")
        warnings.warn(f"{message} They are left out.", stacklevel=1)

    def placed(self, boxes: Sequence[ListedBox], path: Path, image: np.ndarray) -> Frame:
        """A frame with some of these boxes, in its pixels."""
        edges = np.array([one.box for one in boxes], float).reshape(-1, 4)
        edges *= np.tile(image.shape[1::-1], 2) if self.format == "yolo" else 1
        tracks = np.array([one.track for one in boxes], int)
        return unlabelled_frame(path, image, edges, [one.label for one in boxes], tracks)


def unlabelled_frame(path: Path, image: np.ndarray, boxes: np.ndarray, labels: list[str], tracks: np.ndarray) -> Frame:
    """A frame with a detector's boxes, which have no grades and are numbered from 0."""
    ids, grades = list(map(str, range(len(boxes)))), np.full(len(boxes), UNGRADED)
    return Frame(path, image, boxes.round(2), labels, ids, grades, np.zeros(len(boxes), bool), track_ids=tracks)


def _key(value: object) -> str:
    text = unicodedata.normalize("NFC", values.coco_id(value))
    return str(int(text)) if text.isdecimal() else text


def _coco(path: Path) -> Keyed:
    if not isinstance(entries := read_json(path), list):
        raise ValueError(f"{path} is not COCO results, which are a list of `image_id`, `bbox` and `score`.")
    for place, entry in enumerate(entries):
        origin = f"{path}, entry {place}"
        if missing := [key for key in ("image_id", "bbox") if not isinstance(entry, dict) or entry.get(key) is None]:
            raise ValueError(f"{origin}: it lacks {missing}, which COCO results have.")
        score = None if entry.get("score") is None else values.numbers([entry["score"]], "`score`", origin)[0]
        label, track = values.coco_id(entry.get("category_id", "")), values.track(entry.get("track_id"))
        yield entry["image_id"], ListedBox("", label, values.coco_box(entry, origin), track=track, score=score)


def _yolo(files: Sequence[Path]) -> Keyed:
    rows = []
    for file in files:
        for at, words in rows_of(file):
            origin = f"{file}, line {at + 1}"
            if not 5 <= len(words) <= 7:
                raise ValueError(
                    f"{origin}: a row of YOLO's predictions is a class, x, y, width and height, with or without a "
                    f"score and a track. Polygons and keypoints are not read. Received: {len(words)} values"
                )
            rows.append((file.stem, values.numbers(words, "a YOLO row's values", origin), origin))
    # A lone sixth value is a score or a track, and only all the rows together show which.
    sixth = {row[5] for _, row, _ in rows if len(row) > 5}
    scored = any(len(row) == 7 for _, row, _ in rows) or any(one % 1 for one in sixth) or sixth == {1}
    for stem, row, origin in rows:
        more = row[5:]
        if (score := more.pop(0) if scored and more else None) is not None and not 0 <= score <= 1:
            raise ValueError(f"{origin}: the score comes after the box, and is from 0 to 1. Received: {score:g}")
        track = values.count(more[0], "the track", origin) if more and more[0] != UNTRACKED else UNTRACKED
        label = str(values.count(row[0], "the class", origin))
        yield stem, ListedBox("", label, values.yolo_box(row[1:5], origin), track=track, score=score)


def _is_mot(path: Path) -> bool:
    """Whether a single text file is MOT's. Its values may be parted by spaces, as YOLO's are, but are in pixels."""
    sides = next((words[3:5] for _, words in rows_of(path)), [])
    return not sides or not all(re.fullmatch(r"[01](\.\d*)?|[\d.]+e-\d+", side) for side in sides)


def read_predictions(path: Path) -> Predictions:
    """Reads and checks a whole file, or YOLO's folder. An error names the file and the entry."""
    if not path.exists():
        raise FileNotFoundError(f"No such file or folder of predictions: {path}")
    if path.is_dir():
        folder = path / "labels" if (path / "labels").is_dir() else path
        files = [one for one in sorted(folder.glob("[!.]*.txt")) if one.name != "classes.txt"]
        if not files:
            raise ValueError(f"{folder} has no .txt files. Predictions are {_FORMS}.")
        kind, boxes = "yolo", _yolo(files)
    elif path.suffix.lower() == ".json":
        kind, boxes = "coco", _coco(path)
    elif path.suffix.lower() == ".txt":
        kind, boxes = ("mot", mot.results(path)) if _is_mot(path) else ("yolo", _yolo([path]))
    else:
        raise ValueError(f"Predictions are {_FORMS}. Received: {path}")
    frames = defaultdict(list)
    for key, box in boxes:
        frames[_key(key)].append(box)
    if not frames:
        raise ValueError(f"{path} has no boxes.")
    if kind != "yolo":
        values.check_pixels([box.box for own in frames.values() for box in own], path)
    return Predictions(path, kind, dict(frames))
