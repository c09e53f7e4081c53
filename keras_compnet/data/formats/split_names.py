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


def split_named_in(name: str) -> str | None:
    """The split that any word of a name stands for, as in "seg_train", "TestSet" or "valdata"."""
    for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name):
        if found := re.fullmatch(r"(train|test|e?val|dev)(ing|val|id|idation|uation)?(set|data)?", word.lower()):
            return found[1]
    return None


def last_word(path: Path) -> str:
    return _word(_word(path.stem).rpartition("_")[2])


def of_split(paths: Sequence[Path], split: str) -> list[Path]:
    """Those whose names end in a word for it, the preferred first."""
    return [path for wanted in SPLITS[split] for path in paths if last_word(path) == wanted]


def other_split(split: str) -> str:
    return "train" if split == "test" else "test"
