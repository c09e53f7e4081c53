"""Numbers, boxes, flags and grades, as label files spell them."""

import math
import re
import zlib
from collections.abc import Sequence

from ...structures.frames import UNGRADED, UNTRACKED, grade_of

Box = tuple[float, float, float, float]  # left, top, right, bottom
# Boxes may reach out of the frame, but a larger value must be in pixels and not a share of a side.
_MAX_SHARE = 3
_FLAGS = {"true": 1, "yes": 1, "y": 1, "false": 0, "no": 0, "n": 0}
_MISSING = dict.fromkeys(("", "unspecified", "nan", "na", "n/a", "null", "__undefined__"), UNGRADED)
_GRADE_WORDS = {
    word: grade
    for grade, words in enumerate(
        ["none,visible,fully visible", "partial,partly,partially,occluded", "largely,heavy,heavily", "unknown"]
    )
    for word in words.split(",")
}


def numbers(values: Sequence, what: str, origin: str) -> list[float]:
    try:
        found = [float(value) for value in values]
    except (TypeError, ValueError, OverflowError):
        found = [math.nan]
    if not all(abs(value) < 1e9 for value in found):
        raise ValueError(f"{origin}: {what} must be finite numbers, with decimal points. Received: {str(values)[:100]}")
    return found


def whole_number(value: object) -> int | None:
    """The integer that `value` spells, or None. Spreadsheets and pandas write 2 as 2.0, 2,00 or 2.000e+00."""
    found = re.fullmatch(r"([+-]?\d{1,15})(?:\.0*|,0{1,2})?(?:[eE][+-]?0+)?", str(value).strip())
    return int(found[1]) if found else None


def count(value: object, name: str, origin: str) -> int:
    [number] = numbers([value], name, origin)
    if number < 0 or number % 1:
        raise ValueError(f"{origin}: {name} must be a whole number from 0 up. Received: {value!r}")
    return int(number)


def corners(values: Sequence, origin: str) -> Box:
    left, top, right, bottom = numbers(values, "a box's edges", origin)
    if right < left or bottom < top:
        raise ValueError(f"{origin}: a box has a negative width or height. Received: {(left, top, right, bottom)}")
    return left, top, right, bottom


def check_pixels(boxes: Sequence[Box], origin: object) -> None:
    if boxes and max(map(max, boxes)) < 2 and any(edge % 1 for box in boxes for edge in box):
        raise ValueError(f"{origin}: boxes must be in pixels, not in shares of the image. Received: {boxes[0]}")


def coco_box(entry: dict, origin: str) -> Box:
    if not isinstance(entry["bbox"], list) or len(entry["bbox"]) != 4:
        raise ValueError(f"{origin}: `bbox` must be [x, y, width, height]. Received: {str(entry['bbox'])[:80]}")
    if entry.get("bbox_mode", 1) != 1:
        raise ValueError(f"{origin}: `bbox` must be [x, y, width, height]. Received: bbox_mode={entry['bbox_mode']!r}")
    x, y, width, height = numbers(entry["bbox"], "`bbox`", origin)
    return corners([x, y, x + width, y + height], origin)


def coco_id(value: object) -> str:
    """An id as text, the same whether a tool wrote it as 7, 7.0 or "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def yolo_box(row: Sequence[float], origin: str) -> Box:
    """The box of a centre, a width and a height, or that around a polygon's points."""
    if len(row) == 4:
        x, y, width, height = row
        edges = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    else:
        edges = [min(row[::2]), min(row[1::2]), max(row[::2]), max(row[1::2])]
    if max(map(abs, edges)) > _MAX_SHARE:
        raise ValueError(f"{origin}: YOLO's values are shares of the image's sides, not pixels. Received: {row[:4]}")
    return corners(edges, origin)


def angle(degrees: object, origin: str) -> float:
    return math.radians(numbers([degrees or 0], "`rotation`", origin)[0] % 180)


def enclosing_box(box: Box, radians: float) -> Box:
    """The axis-aligned box around `box` after it is rotated about its centre, as CVAT rotates it."""
    left, top, right, bottom = box
    width, height, cosine, sine = right - left, bottom - top, abs(math.cos(radians)), abs(math.sin(radians))
    wider, taller = (cosine * width + sine * height - width) / 2, (sine * width + cosine * height - height) / 2
    return left - wider, top - taller, right + wider, bottom + taller


def stated_size(width: object, height: object, origin: str) -> tuple[float, float] | None:
    """The width and the height, or None if either is missing or 0, which some tools write for an unknown size."""
    sides = numbers([width or 0, height or 0], "the image's width and height", origin)
    return (sides[0], sides[1]) if min(sides) > 0 else None


def _text(value: object) -> str:
    return "" if value is None else str(value).strip().lower()


def flag(value: object, name: str, origin: str) -> int:
    """1, 0, or `UNGRADED` if there is no value."""
    found = (_FLAGS | _MISSING).get(_text(value), whole_number(value))
    if found not in (UNGRADED, 0, 1):
        raise ValueError(f"{origin}: `{name}` must be 0, 1, true or false. Received: {name}={str(value)[:40]!r}")
    return found


def grade(value: object, origin: str, remedy: str = "") -> int:
    text = re.sub(r"[ _-]occluded$", "", _text(value))
    found = (_FLAGS | _MISSING | _GRADE_WORDS | {"not": 0}).get(text, whole_number(value))
    if found is None or not UNGRADED <= found <= 3:
        raise ValueError(
            f"{origin}: the occlusion grade must be 0, 1, 2, 3 or -1; true or false; or none, partly, largely or "
            f"unknown. {remedy}Received: {str(value)[:40]!r}"
        )
    return found


def contradicts(share: object, grade: int, finer: bool) -> bool:
    """Whether a stated hidden share is outside the range of `grade`. Unless grades are `finer`, 1 is any occlusion."""
    try:
        implied = grade_of(float(str(share).replace(",", ".")))
    except ValueError:  # The field holds the user's own text.
        return False
    return implied != grade if finer else bool(implied) != bool(grade)


def track(value: object) -> int:
    """The track's number, or `UNTRACKED`. A track that is named by text gets the CRC-32 of its name."""
    if (number := whole_number(value)) is not None:
        return max(number, UNTRACKED)
    return UNTRACKED if _text(value) in _MISSING else zlib.crc32(ascii(value).encode())


def natural_key(name: str) -> str:
    """A key that sorts "frame9" before "frame10"."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name)


def spelt(number: float, digits: int = 2) -> str:
    return f"{number:.{digits}f}".rstrip("0").rstrip(".")
