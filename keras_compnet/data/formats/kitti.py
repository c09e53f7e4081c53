"""KITTI's object labels, a file for each frame: type, truncation, grade, angle, the box, and then its place in 3D."""

import re
from collections.abc import Mapping
from pathlib import Path

from keras_compnet.data.formats.listed import ListedBox, ListedFrame, corners, numbers, read_text, rows_of
from keras_compnet.structures.frames import UNCLEAR, UNGRADED


def _box(index: int, place: int, words: list[str], origin: str) -> ListedBox:
    if len(words) not in (15, 16):
        raise ValueError(
            f"{origin}: a KITTI row has 15 values, or 16 with a score, and no space in its class's name. "
            f"Received: {len(words)} values"
        )
    truncation, grade, *_ = numbers(words[1:], "the values after the class", origin)
    if grade not in range(UNGRADED, UNCLEAR + 1):
        raise ValueError(f"{origin}: the occlusion grade must be 0, 1, 2, 3 or -1. Received: {words[2]}")
    ignored = "ignore" * (words[0].lower() == "dontcare")
    box = ListedBox(str(index), words[0], corners(words[4:8], origin), int(grade), ignored, place)
    # Tools that know nothing of truncation write 0 or -1.
    return box._replace(truncation=truncation) if 0 < truncation <= 1 else box


def read(path: Path) -> list[ListedFrame]:
    boxes = [_box(index, at, words, f"{path}, line {at + 1}") for index, (at, words) in enumerate(rows_of(path))]
    return [ListedFrame(path, (path.stem,), boxes, visible_only=False)]


def regraded(path: Path, grades: Mapping[int, int]) -> bytes:
    lines = read_text(path).splitlines(keepends=True)
    for place, grade in grades.items():
        lines[place] = re.sub(r"^(\s*\S+\s+\S+\s+)\S+", rf"\g<1>{grade}", lines[place])
    return "".join(lines).encode()
