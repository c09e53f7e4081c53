"""Which folders and files are a data set's training split, and which its test split."""

import re
from collections.abc import Sequence
from pathlib import Path

# In order of preference: a validation set stands in for a missing test set.
SPLITS = {"train": ("train", "training", "trainval"), "test": ("test", "testing", "val", "valid", "validation")}


def _word(name: str) -> str:
    """Names such as "Train", "train2017" and CVAT's "obj_train_data" are all "train"."""
    return re.sub(r"^obj_|_data$|\d+$", "", name.lower())


def split_of(name: str) -> str | None:
    return next((split for split, words in SPLITS.items() if _word(name) in words), None)


def around_split_word(name: str) -> str | None:
    """The letters of a name apart from its word for a split, or None if it has no such word."""
    rest, found = re.subn(r"train(ing|val)?|test(ing)?|e?val(idation|id|uation)?|dev", "", name.lower(), count=1)
    return re.sub(r"[\W\d_]", "", rest) if found else None


def last_word(path: Path) -> str:
    return _word(_word(path.stem).rpartition("_")[2])


def of_split(paths: Sequence[Path], split: str) -> list[Path]:
    """Those whose names end in a word for it, the preferred first."""
    return [path for wanted in SPLITS[split] for path in paths if last_word(path) == wanted]


def other_split(split: str) -> str:
    return "train" if split == "test" else "test"
