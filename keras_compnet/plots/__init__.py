"""Pictures of a model and of its results.

Each function returns a matplotlib `Figure` that pyplot does not know of, so it needs no screen and no closing.
"""

from keras_compnet.audit.recall_page import recall_by_occlusion
from keras_compnet.plots.charts import accuracy_by_occlusion, roc_curves
from keras_compnet.plots.frames import frame
from keras_compnet.plots.galleries import kernel_patches, mixture_images
from keras_compnet.plots.maps import evidence, overlays

__all__ = [
    "accuracy_by_occlusion",
    "evidence",
    "frame",
    "kernel_patches",
    "mixture_images",
    "overlays",
    "recall_by_occlusion",
    "roc_curves",
]
