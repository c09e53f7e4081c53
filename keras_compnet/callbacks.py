"""Watches how a CompNet copes with occlusion while it trains."""

import io
from collections.abc import Sequence
from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from keras_compnet import plots
from keras_compnet._core import checks
from keras_compnet._core.types import AnyPath, DataSource, Labels
from keras_compnet._inputs.class_order import DataClasses
from keras_compnet.backbones.caching import FeatureCache, as_cache
from keras_compnet.evaluation import streams
from keras_compnet.models.compnet import CompNet
from keras_compnet.occlusion.generator import KINDS, LEVELS, Occluders, checked_kinds, generator_of
from keras_compnet.structures.batches import join
from keras_compnet.structures.explanations import Explanation

__all__ = ["OcclusionMonitor"]

# The clean images count as a level.
_OVERLAYS_PER_LEVEL = 4


class OcclusionMonitor(keras.callbacks.Callback):
    """Adds `val_occluded_accuracy` to each epoch's logs and, given `log_dir`, writes to TensorBoard.

    The images are sampled and occluded once, here, so that every epoch is scored on the same pixels.

    Args:
        x, y: Clean validation images with labels, as for `fit`.
        log_dir: Receives a run named `occlusion`: overlays, accuracy by level, kernel and mixture use,
            and the kernels for the projector.
        kinds: Kinds of occluder, which the images take in turn.
        occluders: Your own textures and cut-outs, as for `evaluation.evaluate`.
        max_images: Size of the sample. It is held four times: clean, and at each level.
        cache: A `FeatureCache`, so that a frozen backbone sees each image once.
        seed: Fixes the sample, and the occluders unless an `OcclusionGenerator` is given.

    >>> monitor = OcclusionMonitor(*draw_objects(12, size=32, num_classes=3, seed=1))
    >>> model.compile()
    >>> "val_occluded_accuracy" in model.fit(images, labels, callbacks=[monitor], verbose=0).history
    True
    """

    adds_to_logs = True  # so `fit` runs it before the callbacks that read them

    def __init__(
        self,
        x: DataSource,
        y: Labels | None = None,
        *,
        log_dir: AnyPath | None = None,
        kinds: Sequence[str] = KINDS,
        occluders: Occluders | None = None,
        max_images: int = 256,
        cache: FeatureCache | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        kinds, seed = checked_kinds(kinds), checks.count("seed", seed, 0)
        if not kinds:
            raise ValueError(f"`kinds` must name at least one of {list(KINDS)}. Received: kinds={kinds!r}")
        self.log_dir = log_dir
        self.cache = as_cache(cache)
        generator = generator_of(occluders, seed)
        kept = streams.subset(streams.read(x, y, 32), checks.count("max_images", max_images), seed)
        # Shuffle, so that the first few images, which are plotted, are not all of one class.
        kept = kept[np.random.default_rng(seed).permutation(len(kept))]
        self._classes, self._batches = DataClasses.of(x), {"clean": kept.replace(true_masks=None)}
        for turn, (level, cover) in enumerate(LEVELS.items()):
            cells = zip(kept, streams.shuffled_cycle(kinds, [level], seed + turn), strict=False)
            occluded = join([streams.occlude(one, cell, cover, generator) for one, cell in cells])
            self._batches[level] = occluded.replace(true_masks=None)

    @property
    def _labels(self) -> np.ndarray:
        """The sample's labels, as the model numbers them."""
        labels = self._batches["clean"].parts["labels"]
        numbers = None if self.model is None else self._classes.numbers_in(self.model.class_names)
        return labels if numbers is None else numbers[labels]

    def on_train_begin(self, logs: dict | None = None) -> None:
        if not isinstance(self.model, CompNet):
            raise TypeError(f"OcclusionMonitor watches a CompNet. Received: model={type(self.model).__name__}")
        # Check the data now, so that a mistake does not cost an epoch.
        self.model.adapter.check(self._batches["clean"].inputs, self._labels, labelled=True)

    def on_epoch_end(self, epoch: int, logs: dict | None = None) -> None:
        accuracy = {level: self._accuracy(self._explain(level)) for level in LEVELS}
        if logs is not None:
            logs["val_occluded_accuracy"] = float(np.mean(list(accuracy.values())))
        if self.log_dir is not None:
            self._write(Path(self.log_dir, "occlusion"), epoch, accuracy)

    def _explain(self, level: str) -> Explanation:
        return self.model.explain(self._batches[level].inputs, cache=self.cache)

    def _accuracy(self, found: Explanation) -> float:
        return float(np.mean(found.labels == self._labels))

    def _write(self, run: Path, epoch: int, accuracy: dict[str, float]) -> None:
        import tensorflow as tf

        clean = self._explain("clean")
        kernel_use, mixture_use = _usage_counts(self.model, clean)
        # A class with no image in the sample says nothing about its mixtures.
        sampled = np.unique(self._labels)
        shown = join([batch[:_OVERLAYS_PER_LEVEL] for batch in self._batches.values()])
        found = self.model.explain(shown.inputs, cache=self.cache)
        overlays = plots.overlays(self.model, shown.inputs, found, columns=len(shown) // len(self._batches))
        writer = tf.summary.create_file_writer(str(run))
        with writer.as_default(step=epoch):
            for level, value in {"clean": self._accuracy(clean), **accuracy}.items():
                tf.summary.scalar(f"accuracy_by_occlusion/{level}", value)
            tf.summary.scalar("use/dead_kernels", np.sum(kernel_use == 0))
            tf.summary.scalar("use/dead_mixtures", np.sum(mixture_use[sampled] == 0))
            tf.summary.histogram("use/cells_per_kernel", kernel_use)
            tf.summary.image("use/chart", _render(_use_chart(kernel_use, mixture_use, self.model.class_names)))
            tf.summary.image("overlays", _render(overlays))
        writer.close()
        if self.model.head.has_directions:
            _write_projector(run, self.model, kernel_use)


def _usage_counts(model: CompNet, found: Explanation) -> tuple[np.ndarray, np.ndarray]:
    """Cells won by each kernel of the finest head, and images won by each (class, mixture)."""
    head = model.heads[0]
    mixture_use = np.zeros((model.num_classes, head.num_mixtures), int)
    np.add.at(mixture_use, (found.labels, found.mixtures), 1)
    return np.bincount(found.parts.ravel(), minlength=head.num_kernels), mixture_use


def _use_chart(kernel_use: np.ndarray, mixture_use: np.ndarray, class_names: list[str]) -> Figure:
    figure = Figure(figsize=(9, 4), layout="constrained")
    kernels, mixtures = figure.subplots(1, 2, width_ratios=[3, 2])
    kernels.stairs(np.sort(kernel_use)[::-1], fill=True)
    kernels.axvspan(np.count_nonzero(kernel_use), len(kernel_use), color="mistyrose", linewidth=0)
    kernels.set(title="Cells won (pink: none)", xlabel="Kernels, busiest first", xlim=(0, len(kernel_use)))
    kernels.set_yscale("symlog", linthresh=1)
    counts = mixtures.imshow(np.ma.masked_equal(mixture_use, 0), vmin=0, aspect="auto", interpolation="nearest")
    mixtures.set(title="Images won (pink: none)", xlabel="Mixture", facecolor="mistyrose")
    mixtures.set_xticks(range(mixture_use.shape[1]))
    rows = range(0, len(class_names), -(-len(class_names) // 20))
    mixtures.set_yticks(rows, [class_names[row][:24] for row in rows], parse_math=False, usetex=False)
    figure.colorbar(counts)
    return figure


def _render(figure: Figure) -> np.ndarray:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=90)
    return np.asarray(Image.open(buffer).convert("RGB"))[None]


def _write_projector(run: Path, model: CompNet, kernel_use: np.ndarray) -> None:
    from tensorboard.plugins import projector

    config = projector.ProjectorConfig()
    for index, head in enumerate(model.heads):
        name = f"kernels_{index}"
        directions = keras.ops.convert_to_numpy(head.kernels.directions).T
        _write_table(run / f"{name}.tsv", directions / np.linalg.norm(directions, axis=1, keepdims=True))
        config.embeddings.add(tensor_name=name, tensor_path=f"{name}.tsv")
    _write_table(run / "use.tsv", np.column_stack([np.arange(len(kernel_use)), kernel_use]), "kernel\tcells")
    config.embeddings[0].metadata_path = "use.tsv"
    projector.visualize_embeddings(str(run), config)


def _write_table(path: Path, rows: np.ndarray, header: str = "") -> None:
    # A running TensorBoard may read the file at any moment.
    partial = path.with_suffix(".partial")
    np.savetxt(partial, rows, fmt="%.7g", delimiter="\t", header=header, comments="")
    partial.replace(path)
