"""Checks a model's state and its inputs before each call, once, however many of Keras's methods the call passes."""

import collections
import contextlib
import warnings
from collections.abc import Callable, Iterator

import keras
import numpy as np

from keras_compnet._backend import devices, private
from keras_compnet._core.types import AnyPath, Tensor
from keras_compnet._inputs.adapter import Data, DataAdapter
from keras_compnet.detection.detector import DetectionNetwork, Detector
from keras_compnet.frames.box_head import BoxHead
from keras_compnet.head.compnet_head import CompNetHead
from keras_compnet.saving.files import write_whole
from keras_compnet.training import stock_callbacks
from keras_compnet.training.objective import Objective
from keras_compnet.training.session import FitSession
from keras_compnet.training.stages import Recalibration, mark_stale

_NOT_ADAPTED = "This model has seen no training images yet. Call `fit` or `adapt` first."


class Guard:
    def __init__(self, adapter: DataAdapter, head: CompNetHead, box_head: BoxHead, objective: Objective) -> None:
        self.adapter, self.head, self.box_head, self.objective = adapter, head, box_head, objective
        self.session: FitSession | None = None  # that of a running `fit`
        self._epochs: tuple[Recalibration, stock_callbacks.Callbacks] | None = None  # of that `fit`, once they begin
        self._checked = collections.deque[None]()  # an entry for each thread whose data is checked already

    def require_adapted(self) -> None:
        if not devices.to_numpy(self.head.adapted):
            raise RuntimeError(_NOT_ADAPTED)

    def require_calibrated(self, frames: bool = False) -> None:
        """It only warns if training has outdated the calibration."""
        self.require_adapted()
        if not self.session and devices.to_numpy(self.head.stale):
            warnings.warn(
                "The backbone or your own layers have been trained since the confidence, the map and the unknown score "
                "were calibrated, as by `train_on_batch`. Call `recalibrate` with the training data.",
                stacklevel=3,
            )
        if frames and not self.session and devices.to_numpy(self.box_head.stale):
            warnings.warn("The backbone has been trained since it saw frames. Call `learn_scenes` again.", stacklevel=3)

    def require_detector(self, detector: Detector | None) -> None:
        if detector is None:
            raise ValueError("This model has no detector. Build it with `detector=True`, or train it with --detector.")
        if not detector.ready:
            raise ValueError("The detector has seen no frames yet. Call `fit` or `learn_scenes` on `data.from_boxes`.")

    def kind_of_box(self, visible_only: bool | None) -> bool:
        if visible_only and not self.box_head.ready:
            message = "This model has seen no frames, so `amodal_boxes` are the boxes as given. Call `learn_scenes`."
            warnings.warn(message, stacklevel=3)
        return bool(devices.to_numpy(self.box_head.visible_only) if visible_only is None else visible_only)

    def called_on(self, inputs: Tensor) -> Tensor:
        """The inputs of a direct call. Tensors are checked if they have values, and are kept for their gradients."""
        if self._checked:
            return inputs
        if isinstance(inputs, np.ndarray):
            self.require_adapted()
            inputs = self.adapter.inputs(inputs)
        parts = keras.tree.flatten(inputs)
        if not isinstance(inputs, list | tuple) and all(map(devices.has_values, parts)) and all(map(len, parts)):
            self.adapter.check(inputs, labelled=False)
        return inputs

    def check_trace(self, training: bool) -> None:
        """A model inside another one is only ever traced, so this is where it can say that it has learnt nothing."""
        # JAX hides the weights from the steps of an outer model's `fit`, but not from the trace before them.
        if not self._checked and devices.value_outside_trace(self.head.adapted) == 0:
            # On JAX, an error in a step would cost the outer model its weights.
            if training is True and keras.backend.backend() != "jax":
                raise RuntimeError(f"{_NOT_ADAPTED} The `fit` of a model around it does not do that.")
            warnings.warn(
                "A CompNet inside another model, or called on tensors, has seen no training images yet and gives "
                "chance results. Call its `adapt` first.",
                stacklevel=1,
            )

    @contextlib.contextmanager
    def _unchecked(self) -> Iterator[None]:
        self._checked.append(None)
        try:
            yield
        finally:
            self._checked.pop()

    @contextlib.contextmanager
    def fitting(self, session: FitSession) -> Iterator[None]:
        self.session = session
        try:
            with self._unchecked():
                yield
        finally:
            self.session = self._epochs = None

    def begin_epochs(
        self, network: DetectionNetwork, recalibration: Recalibration, callbacks: stock_callbacks.Callbacks
    ) -> None:
        mark_stale(network)
        self._epochs = recalibration, callbacks

    def save(
        self, network: DetectionNetwork, write: Callable[[AnyPath], object], path: AnyPath, overwrite: bool
    ) -> None:
        """A checkpoint holds the model that `fit` would leave if it ended now."""
        with contextlib.ExitStack() as stack:
            if self._epochs is not None and not stock_callbacks.is_backup(path, self._epochs[1]):
                stack.enter_context(self._epochs[0].meanwhile(network))
            write_whole(write, path, overwrite)

    @contextlib.contextmanager
    def checking(self, model: keras.Model, data: Data, labelled: bool) -> Iterator[Tensor]:
        """It yields `data.x` as the model's `call` takes it."""
        if not self.session:
            self.objective.use(model, self.objective.distiller)
        with self._unchecked(), private.keeping_weights(model):
            if self.session and self.session.has_checked(data.x, data.y):
                yield data.x
                return
            self.require_adapted()
            data = data._replace(x=self.adapter.labelled(data.x) if labelled else self.adapter.inputs(data.x))
            with self.adapter.checking(data, labelled=labelled, replicas=devices.replicas(model)) as x:
                yield x
