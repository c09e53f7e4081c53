"""Datasets from a table of paths and labels."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from keras_compnet._core.types import AnyPath
from keras_compnet.data.files import from_entries
from keras_compnet.data.spelling import check_spelling
from keras_compnet.data.splits import Options, Splits
from keras_compnet.labels.formats.csv_table import read_table


def from_csv(
    path: AnyPath,
    *,
    image_size: Sequence[int] = (224, 224),
    keep_aspect: bool = False,
    batch_size: int = 32,
    validation_split: float = 0.0,
    class_names: Sequence[str] | None = None,
    seed: int = 0,
    skip_broken: bool = False,
    columns: Mapping[str, str | None] | None = None,
) -> Splits:
    """Load a UTF-8 table with the columns `path`, `label` and optionally `xmin`, `ymin`, `xmax`, `ymax`.

    Args:
        path: The table. Its paths are relative to its folder, and its boxes are in pixels of the upright image.
        columns: The header of each role whose column has an unusual name, as in `{"path": "photo", "xmin": "from"}`.
            docs/data.md lists the roles.
        image_size, keep_aspect, batch_size, validation_split, class_names, seed, skip_broken: As for `from_folder`.

    Returns:
        `Splits`. Crops of one photo stay on one side of the split.

    >>> with open("photos/labels.csv", "w") as table:
    ...     print("path,label", "boat/0.png,boat", "bus/1.png,bus", sep="\\n", file=table)
    >>> from_csv("photos/labels.csv").class_names
    ['boat', 'bus']
    """
    options = Options(image_size, batch_size, validation_split, class_names, seed, keep_aspect)
    entries = read_table(Path(path).expanduser(), columns)
    if class_names is None:
        check_spelling((entry.label, entry.origin) for entry in entries)
    return from_entries(entries, options, skip_broken)
