"""Reads the files of decisions that the page of doubts saves."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from keras_compnet._core.types import Config
from keras_compnet.labels.formats.text_files import read_json


def not_decisions(path: Path) -> ValueError:
    return ValueError(f"{path} is not a file of decisions, as the page of doubts saves it.")


class DecisionFile(NamedTuple):
    """One file of decisions. Its `reviewer` is the browser that saved it, or else the path that it was given by.

    Its `digest` is that of the file as it was first given, so that it is still known after its copy has been edited.
    """

    path: Path
    document: Config
    is_new: bool

    @classmethod
    def read(cls, path: Path, is_new: bool) -> "DecisionFile":
        document = read_json(path)
        if not isinstance(document, dict) or not isinstance(document.get("decisions"), list):
            raise not_decisions(path)
        if not isinstance(document.get("includes", {}), dict):
            raise not_decisions(path)
        stated, document = document.pop("digest", None), {"reviewer": str(path.resolve())} | document
        digest = hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
        return cls(path, document | {"digest": digest if is_new else stated or digest}, is_new)

    @property
    def reviewer(self) -> str:
        return str(self.document["reviewer"])

    @property
    def saved(self) -> str:
        return str(self.document.get("saved", ""))

    def includes(self, other: "DecisionFile") -> bool:
        """Whether it carries on from `other`: it was saved later on the same page, or after `other` was loaded."""
        if "page" not in self.document or self.document["page"] != other.document.get("page"):
            return False
        if self.reviewer == other.reviewer:
            return self.saved > other.saved
        return str(self.document.get("includes", {}).get(other.reviewer, "")) >= other.saved != ""


def current(files: Sequence[DecisionFile]) -> list[DecisionFile]:
    """The files that no other carries on from, the earliest first. The order in which they come does not matter."""
    return sorted((one for one in files if not any(other.includes(one) for other in files)), key=lambda one: one.saved)
