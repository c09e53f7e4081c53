"""Which names of folders, files and keys stand for a split."""

import re

SPLITS = "train", "valid", "test"
# This split holds training and validation frames. They are for training, unless another split claims them.
TRAINVAL = "trainval"
_WORDS = {
    TRAINVAL: r"train(ing)?val(id|idation)?",
    "train": r"train(ing)?",
    "valid": r"val(id|idate|idation)?|eval(uation)?|dev",
    "test": r"test(ing|s)?|h[eo]ldout",
}
_FILLERS = {"obj", "set", "data", "path", "dir", "images", "labels", "list", "split"}


def _words(name: str) -> list[str]:
    joined = re.sub(r"(?i)(?<=train)[\W_](?=val)|(?<=h[eo]ld)[\W_](?=out)", "", name)
    joined = re.sub(r"(?i)trainval|h[eo]ldout", lambda found: f" {found[0].lower()}", joined)
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", joined)]


def _split(word: str) -> str:
    return next((split for split, pattern in _WORDS.items() if re.fullmatch(f"({pattern})(set|data)?", word)), "")


def split_of(name: str) -> str:
    """The split that a whole name stands for, as "Train", "val2017" and CVAT's "obj_train_data" do."""
    words = [word for word in _words(name) if word not in _FILLERS]
    return _split(words[0]) if len(words) == 1 else ""


def split_in(*names: str) -> str:
    """The split that any word stands for, as in "instances_val2017" or "TestSet". A later name or word wins."""
    return next(filter(None, (_split(word) for name in names[::-1] for word in _words(name)[::-1])), "")
