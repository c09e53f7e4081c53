"""One model's results, and their text, JSON and CSV forms."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from keras_compnet._core import checks
from keras_compnet._core.tables import as_csv, as_text
from keras_compnet._core.types import Config
from keras_compnet.evaluation import metrics
from keras_compnet.evaluation.metrics import Estimate, Localisation
from keras_compnet.evaluation.streams import CLEAN, REAL, Cell
from keras_compnet.occlusion.recipes import Cover

Names = str | Iterable[str] | None
ALL = "all"
OUTCOME = np.dtype([("source", int), ("label", int), ("predicted", int), ("confidence", float)])


def _correct(outcomes: np.ndarray) -> np.ndarray:
    return outcomes["predicted"] == outcomes["label"]


@dataclass(repr=False, eq=False)
class Report:
    """What `evaluate` returns. It prints as a table."""

    class_names: list[str]
    kinds: tuple[str, ...]
    levels: dict[str, Cover]
    outcomes: dict[Cell, np.ndarray]
    pixels: dict[Cell, np.ndarray]

    @property
    def real_levels(self) -> list[str]:
        return [level for level, kind in self.outcomes if kind == REAL]

    def accuracy(self, level: Names = None, kind: Names = None) -> Estimate:
        """The share of images classified correctly.

        Args:
            level, kind: A name, several names, or None for all the generated occlusions. `level="clean"` picks the
                clean images, and `kind="real"` the really occluded ones.

        Returns:
            An `Estimate`, with its 95% interval.

        >>> value, low, high = report.accuracy(["L2", "L3"], "white")
        >>> low <= value <= high
        True
        """
        outcomes = self._select(level, kind)
        return metrics.accuracy(_correct(outcomes), outcomes["source"])

    def gain_over(self, other: "Report", level: Names = None, kind: Names = None) -> Estimate:
        """This accuracy minus another's.

        Args:
            other: A report from the same call to `compare`.
            level, kind: As for `accuracy`.

        Returns:
            An `Estimate`. Its interval is paired, so it is tighter than the two apart suggest.

        >>> print(report.gain_over(report))
        0.0 [0.0, 0.0]
        """
        ours, theirs = self._select(level, kind), other._select(level, kind)  # noqa: SLF001
        if not np.array_equal(ours[["source", "label"]], theirs[["source", "label"]]):
            raise ValueError("A gain needs two reports on the same images. Take both from one call to `compare`.")
        return metrics.resampled_mean(_correct(ours).astype(int) - _correct(theirs), ours["source"])

    def calibration_error(self, level: Names = None, kind: Names = None) -> float:
        """How far confidence is from accuracy.

        Args:
            level, kind: As for `accuracy`.

        Returns:
            The expected calibration error of the top class, over 15 equal bins of confidence.

        >>> 0 <= report.calibration_error("clean") <= 1
        True
        """
        outcomes = self._select(level, kind)
        return metrics.calibration_error(outcomes["confidence"], _correct(outcomes))

    @property
    def confusion(self) -> np.ndarray:
        """Counts over the generated occlusions (the clean images if there are none); rows are true classes."""
        return self.confusion_at(None if self.kinds else CLEAN)

    def confusion_at(self, level: Names = None, kind: Names = None) -> np.ndarray:
        """Which classes are taken for which.

        Args:
            level, kind: As for `accuracy`.

        Returns:
            Counts of shape `(classes, classes)`; rows are true classes.

        >>> report.confusion_at("clean").sum(axis=1).tolist()
        [16, 16, 16]
        """
        outcomes, size = self._select(level, kind), len(self.class_names)
        return np.bincount(outcomes["label"] * size + outcomes["predicted"], minlength=size**2).reshape(size, size)

    @property
    def localisation(self) -> dict[str, Localisation] | None:
        """For each kind and for `"all"`, over every level. None for a model without an occlusion map."""
        if not self.pixels or not self.kinds:
            return None
        return {kind: self.localisation_at(kind=kind) for kind in self.kinds} | {ALL: self.localisation_at()}

    def localisation_at(self, level: Names = None, kind: Names = None) -> Localisation:
        """How well a CompNet's map finds generated occluders.

        Args:
            level, kind: As for `accuracy`.

        Returns:
            A `Localisation` over all their pixels.

        >>> report.localisation_at(kind="white").auroc > 0.5
        True
        """
        cells = self._cells(level, kind)
        if not self.pixels or any(cell[1] not in self.kinds for cell in cells):
            raise ValueError(f"Localisation needs a CompNet and generated occlusions. Received: {level=}, {kind=}")
        return metrics.localisation(np.sum([self.pixels[cell] for cell in cells], axis=0))

    @property
    def clean_marked(self) -> float | None:
        """The share of clean pixels whose map is above 0.5. None for a model without an occlusion map."""
        if not self.pixels:
            return None
        counts = self.pixels[CLEAN, CLEAN]
        return float(counts[:, metrics.MAP_BINS // 2 :].sum() / counts.sum())

    def _cells(self, level: Names, kind: Names) -> list[Cell]:
        def chosen(name: str, value: str | Iterable[str], options: list[str]) -> list[str]:
            return [checks.one_of(name, item, options) for item in ([value] if isinstance(value, str) else value)]

        if level == CLEAN:
            return [(CLEAN, CLEAN)]
        kinds = self.kinds if kind is None else chosen("kind", kind, [*self.kinds, *[REAL][: len(self.real_levels)]])
        cells = [cell for cell in self.outcomes if cell[1] in kinds]
        if not cells:
            raise ValueError(f'No such occlusions were scored; try level="clean". Received: {level=}, {kind=}')
        if level is None:
            return cells
        levels = chosen("level", level, list(dict.fromkeys(name for name, _ in cells)))
        return [cell for cell in cells if cell[0] in levels]

    def _select(self, level: Names, kind: Names) -> np.ndarray:
        return np.concatenate([self.outcomes[cell] for cell in self._cells(level, kind)])

    def _rows(self) -> list[Config]:
        """A row for each cell and margin of the table. A level or kind of None stands for all of them."""
        groups: list[tuple[str | None, str | None]] = [(CLEAN, CLEAN)]
        if self.kinds:
            groups += [(level, kind) for level in [*self.levels, None] for kind in [*self.kinds, None]]
        if self.real_levels:
            groups += [(level, REAL) for level in [*self.real_levels, None]]
        rows = []
        for level, kind in groups:
            value, low, high = self.accuracy(level, kind)
            found = self.localisation_at(level, kind) if self.pixels and kind not in (CLEAN, REAL) else None
            rows.append(
                {
                    "level": level or ALL,
                    "kind": kind or ALL,
                    "images": len(self._select(level, kind)),
                    "accuracy": value,
                    "low": low,
                    "high": high,
                    "calibration_error": self.calibration_error(level, kind),
                    "auroc": found.auroc if found else None,
                    "iou": found.iou if found else None,
                }
            )
        return rows

    def to_dict(self) -> Config:
        """The whole report.

        Returns:
            Plain lists and numbers, with a row for each cell and margin of the table.

        >>> report.to_dict()["rows"][0]["images"]
        48
        """
        curves = {
            kind: {name: np.asarray(value).tolist() for name, value in found._asdict().items()}
            for kind, found in (self.localisation or {}).items()
        }
        return {
            "class_names": list(self.class_names),
            "kinds": list(self.kinds),
            "levels": {name: list(cover) for name, cover in self.levels.items()},
            "rows": self._rows(),
            "confusion": self.confusion.tolist(),
            "clean_marked": self.clean_marked,
            "localisation": curves or None,
        }

    def to_json(self) -> str:
        """`to_dict`, for a file.

        Returns:
            JSON text.

        >>> report.to_json()[:39]
        '{"class_names": ["boat", "bus", "car"],'
        """
        return json.dumps(self.to_dict(), allow_nan=False)

    def to_csv(self) -> str:
        """The rows of `to_dict`, for a spreadsheet.

        Returns:
            CSV text, with a header.

        >>> report.to_csv().splitlines()[0]
        'level,kind,images,accuracy,low,high,calibration_error,auroc,iou'
        """
        return as_csv(self._rows())

    def __repr__(self) -> str:
        lines = [
            "Accuracy in %, with 95% intervals",
            f"clean: {self.accuracy(CLEAN)} on {len(self._select(CLEAN, None))} images",
        ]
        lines += [f"really occluded, {level}: {self.accuracy(level, REAL)}" for level in self.real_levels]
        calibration = f"Expected calibration error: clean {self.calibration_error(CLEAN):.3f}"
        if self.kinds:
            lines += ["", self._table()]
            calibration += f", occluded {self.calibration_error():.3f}"
        lines += ["", calibration]
        if self.clean_marked is not None:
            lines.append(f"Share of clean crops marked as hidden: {self.clean_marked:.1%}")
        return "\n".join(lines)

    def _table(self) -> str:
        found, rows = self.localisation, accuracy_rows(self)
        if found:
            rows = [[*row, f"{found[row[0]].auroc:.3f}", f"{found[row[0]].iou:.3f}"] for row in rows]
        return as_text(["", *level_titles(self.levels), ALL, *(["AUROC", "IoU"] if found else [])], rows)


def accuracy_rows(report: Report) -> list[list[str]]:
    levels = [*report.levels, None]
    return [[kind or ALL, *(str(report.accuracy(level, kind)) for level in levels)] for kind in [*report.kinds, None]]


def level_titles(levels: dict[str, Cover]) -> list[str]:
    return [f"{name} ({low:.0%}-{high:.0%})" for name, (low, high) in levels.items()]
