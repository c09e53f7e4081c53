"""Score any Keras classifier under occlusion, beside baselines on the same backbone; and audit labelled boxes."""

from keras_compnet.audit.auditing import audit_boxes
from keras_compnet.audit.corrections import apply_decisions
from keras_compnet.audit.recall import RecallReport
from keras_compnet.audit.review import BoxReview, review_boxes
from keras_compnet.evaluation.baselines import pooled_baseline
from keras_compnet.evaluation.detection import DetectionReport, detector_baseline, evaluate_detection
from keras_compnet.evaluation.metrics import Estimate, Localisation
from keras_compnet.evaluation.recall import recall_by_occlusion
from keras_compnet.evaluation.report import Report
from keras_compnet.evaluation.scoring import compare, evaluate
from keras_compnet.evaluation.tuned_baseline import fine_tuned_baseline

__all__ = [
    "BoxReview",
    "DetectionReport",
    "Estimate",
    "Localisation",
    "RecallReport",
    "Report",
    "apply_decisions",
    "audit_boxes",
    "compare",
    "detector_baseline",
    "evaluate",
    "evaluate_detection",
    "fine_tuned_baseline",
    "pooled_baseline",
    "recall_by_occlusion",
    "review_boxes",
]
