"""Finds labels that differ only in spelling, since each would become a class of its own."""

import re
import unicodedata
from collections.abc import Iterable

from keras_compnet._inputs.class_order import composed


def _normalized(label: str) -> str:
    seen = "".join(x for x in unicodedata.normalize("NFKC", label) if unicodedata.category(x) != "Cf")
    words = re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", seen.replace("_", " ").casefold()).strip().rstrip(".")
    whole_number = re.fullmatch(r"\+?0*(\d+)(?:[.,]0{1,2})?", words)
    return whole_number[1] if whole_number else words


def check_spelling(labels: Iterable[tuple[str, str]]) -> None:
    """Refuses two spellings of one class. Each label comes with the text that begins its error message."""
    spellings: dict[str, str] = {}
    known: set[str] = set()
    for typed, origin in labels:
        if typed in known:
            continue
        known.add(typed)
        label = composed(typed)
        if (first := spellings.setdefault(_normalized(label), label)) != label:
            raise ValueError(
                f"{origin}The labels {first!r} and {label!r} look like one class. "
                "Use one spelling, or list both in `class_names` or --classes."
            )
