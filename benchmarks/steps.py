"""Runs each step of a benchmark once, keeps its result, and prints the tables."""

import contextlib
import dataclasses
import inspect
import multiprocessing
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import joblib
import keras

import keras_compnet
from keras_compnet import CompNet, build_compnet

RESNET_18 = "hf://timm/resnet18.a1_in1k"
Row = tuple[str, Mapping[str, object]]  # the table's title, and a cell for each heading


def backbone_of(name: str | Path) -> Any:
    """`name` is as for `build_compnet`, or a .keras file."""
    return keras.saving.load_model(name) if str(name).endswith(".keras") else name


def build(backbone: str | Path, size: int, **options: Any) -> CompNet:
    return build_compnet(backbone_of(backbone), input_shape=(size, size, 3), **options)


def _finished(function: Callable, *arguments: Any) -> Any:
    # KerasHub prints as it loads some backbones, which would end up among the tables.
    with contextlib.redirect_stdout(sys.stderr):
        result = function(*arguments)
        return list(result) if isinstance(result, Iterator) else result


def in_new_process(function: Callable, *arguments: Any) -> Any:
    """So that nothing is left of another step: no memory, compiled function or random state."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_finished, function, *arguments).result()


def _files(value: object) -> list[tuple[str, int, float]]:
    """The state of the files that an argument names."""
    if dataclasses.is_dataclass(value):
        value = dataclasses.astuple(value)
    if isinstance(value, tuple | list):
        return [file for part in value for file in _files(part)]
    if not isinstance(value, Path) and not str(value).endswith(".keras"):
        return []
    files = filter(Path.is_file, [Path(value), *sorted(Path(value).rglob("*"))])
    return [(str(file), file.stat().st_size, file.stat().st_mtime) for file in files]


def _measured(function: Callable, arguments: tuple, state: object) -> Any:
    named = (str(one) for one in arguments if isinstance(one, Path))
    print("Measuring", function.__module__, function.__name__, *named, file=sys.stderr, flush=True)
    return in_new_process(function, *arguments)


class Steps:
    """Calls a function, unless `folder` has its result. Several commands may share a folder at the same time.

    A result holds until the library, the function's module, its arguments or the files that they name change.
    """

    def __init__(self, folder: Path) -> None:
        self._measured = joblib.Memory(folder, verbose=0).cache(_measured)
        sources = sorted(Path(keras_compnet.__file__).parent.rglob("*.py"))
        self._library = [keras.__version__, keras.backend.backend(), *map(Path.read_bytes, sources)]

    def __call__(self, function: Callable, *arguments: Any) -> Any:
        module = Path(inspect.getfile(function)).read_bytes()
        return self._measured(function, arguments, joblib.hash([self._library, module, _files(arguments)]))


def print_tables(rows: Iterable[Row]) -> None:
    tables = defaultdict(list)
    for title, cells in rows:
        tables[title].append({name: f"{x:.2f}" if isinstance(x, float) else str(x) for name, x in cells.items()})
    for title, table in tables.items():
        headings = list(dict.fromkeys(heading for row in table for heading in row))
        lines = [headings, *([row.get(heading, "") for heading in headings] for row in table)]
        first, *others = (f"| {' | '.join(line)} |" for line in lines)
        print(f"## {title}", "", first, "|" + "---|" * len(headings), *others, "", sep="\n", flush=True)
