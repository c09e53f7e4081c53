"""Small cross-validated models on the descriptors. Each box is predicted by one fitted on the other folds."""

import warnings
from collections.abc import Callable, Iterator

import numpy as np
from scipy import linalg, special
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold
from sklearn.preprocessing import normalize
from sklearn.utils import gen_batches
from sklearn.utils.class_weight import compute_sample_weight

from keras_compnet.structures import geometry

_COMPONENTS, _MAX_ROWS, _MAX_ROWS_PER_CLASS, _MAX_KERNEL_ROWS = 256, 20_000, 2000, 3000
# With fewer boxes to learn from, the right labels of a class would be doubted.
_MIN_ROWS_PER_CLASS = 10
_SELF_TRAINING_ROUNDS, _UNGRADED_PSEUDOCOUNT = 5, 50
# A row for each grade border: the weights of the log hidden share and the log overlap. A visible box that is largely
# hidden hardly overlaps its occluder's. These and the next were chosen on training frames of a street and a tabletop.
_CUE_WEIGHTS = np.array([[0.6, 0.5], [1.2, 0.0]])
_CUES_AT_ZERO_LOG_ODDS, _CUE_OFFSETS = np.array([[0.07, 0.05], [0.4, 0.4]]), np.array([0.01, 0.02])
# These log odds are added at each border for the occluders that both cues miss, such as poles and bushes.
_MISSED_LOG_ODDS = 0.7, 0.0
_KERNEL_GAMMA, _RIDGE, _TRIES = 2.0, 0.3, 16


def folds_of(groups: np.ndarray, count: int) -> np.ndarray:
    """Each box's fold. The folds are of about equal size, and no group is split."""
    folds = np.zeros(len(groups), int)
    if len(set(groups)) < 2:
        return folds
    for fold, (_, rows) in enumerate(GroupKFold(min(count, len(set(groups)))).split(groups, groups=groups)):
        folds[rows] = fold
    return folds


def reducer(sample: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """The projection of descriptors on the principal components of a `sample` of them."""
    with np.errstate(invalid="ignore"):  # Boxes may all look the same.
        axes = PCA(min(_COMPONENTS, *sample.shape), random_state=0).fit(sample.astype("float32"))
    length = np.sqrt(axes.explained_variance_.sum()) + 1e-6
    return lambda descriptors: (descriptors.astype("float32") - axes.mean_) @ axes.components_.T / length


def _splits(folds: np.ndarray, usable: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows to learn from, shuffled, and those to judge."""
    order = np.random.default_rng(0).permutation(np.flatnonzero(usable))
    return ((order[folds[order] != fold], np.flatnonzero(folds == fold)) for fold in np.unique(folds))


def _regression(
    inverse_penalty: float, x: np.ndarray, y: np.ndarray, weights: np.ndarray | None = None
) -> LogisticRegression:
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        warnings.filterwarnings("ignore", "The number of unique classes")
        return LogisticRegression(C=inverse_penalty, max_iter=200).fit(x, y, weights)


def class_probabilities(features: np.ndarray, labels: np.ndarray, folds: np.ndarray, classes: int) -> np.ndarray:
    """Held-out probabilities, NaN if the other folds have too few boxes of a row's class. A label of -1 means none."""
    found = np.zeros((len(labels), classes), "float32")
    for rows, judged in _splits(folds, labels >= 0):
        known = np.flatnonzero(np.bincount(labels[rows], minlength=classes) >= _MIN_ROWS_PER_CLASS)
        if len(known) > 1:
            most = min(_MAX_ROWS_PER_CLASS, max(_MAX_ROWS // len(known), 50))
            rows = np.concatenate([rows[labels[rows] == label][:most] for label in known])
            found[judged[:, None], known] = _regression(20, features[rows], labels[rows]).predict_proba(
                features[judged]
            )
        else:
            found[judged[:, None], known] = 1
        found[judged[~np.isin(labels[judged], [-1, *known]) | (not len(known))]] = np.nan
    return found


def held_out_log_odds(
    features: np.ndarray,
    truth: np.ndarray,
    usable: np.ndarray,
    folds: np.ndarray,
    inverse_penalty: float,
    balanced: bool = False,
) -> np.ndarray:
    """For every row, from the `usable` rows of the other folds. It is zero if those are all of one kind."""
    found = np.zeros(len(truth))
    for rows, judged in _splits(folds, usable):
        if len(set(truth[rows := rows[:_MAX_ROWS]])) > 1:
            weights = compute_sample_weight("balanced", truth[rows]) if balanced else None
            found[judged] = _regression(inverse_penalty, features[rows], truth[rows], weights).decision_function(
                features[judged]
            )
    return found


def held_out_growth(features: np.ndarray, growth: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """How each box's edges should move, by kernel ridge regression on the rows whose `growth` is not NaN."""
    found = np.zeros(growth.shape)
    for rows, judged in _splits(folds, ~np.isnan(growth[:, 0])):
        if len(rows := rows[:_MAX_KERNEL_ROWS]) >= _MIN_ROWS_PER_CLASS:
            ridge = KernelRidge(alpha=0.5, kernel="rbf", gamma=1).fit(features[rows], growth[rows].clip(-1, 1))
            for some in gen_batches(len(judged), _MAX_KERNEL_ROWS):
                found[judged[some]] = ridge.predict(features[judged[some]])
    return found.clip(-0.3, 1)


def cue_log_odds(cues: np.ndarray, border: int) -> np.ndarray:
    """The log odds of being above a grade border, from the hidden share and the overlap. A NaN cue is ignored."""
    return np.nan_to_num(np.log((cues + _CUE_OFFSETS) / _CUES_AT_ZERO_LOG_ODDS[border])) @ _CUE_WEIGHTS[border]


def appearance_log_odds(features: np.ndarray, truth: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Held-out log odds of `truth`, without the intercept, which only reflects its share in each fold."""
    found = np.zeros(len(truth))
    for rows, judged in _splits(folds, np.ones(len(folds), bool)):
        if len(set(truth[rows := rows[:_MAX_ROWS]])) > 1:
            found[judged] = features[judged] @ _regression(1, features[rows], truth[rows]).coef_[0]
    return found


def grade_probabilities(
    features: np.ndarray, layout: np.ndarray, cues: np.ndarray, above: np.ndarray, folds: np.ndarray
) -> np.ndarray:
    """The probabilities that each box is above grade 0, and above grade 1.

    `above` holds people's answers, or NaN. For those boxes, self-training starts from the `cues`, which are the hidden
    share and the overlap. It learns the appearance that goes with them in other frames, which corrects their errors.
    """
    found = np.zeros(above.shape)
    for border in (0, 1):
        prior = cue_log_odds(cues, border)
        for rows, judged in _splits(folds, np.ones(len(folds), bool)):
            answers = above[rows := rows[:_MAX_ROWS], border]
            given = np.count_nonzero(~np.isnan(answers))
            trust = given / (len(rows) + _UNGRADED_PSEUDOCOUNT)
            # Without grades, the layout would only reproduce the overlap cue, so its weight grows with their number.
            inputs, odds = np.hstack([features, trust * layout]), 1.5 * prior
            share = np.mean(np.where(np.isnan(answers), prior[rows] > 0, answers))
            for _ in range(1 if given == len(rows) else _SELF_TRAINING_ROUNDS):
                targets = np.where(np.isnan(answers), special.expit(odds[rows]), answers)
                sides, weights = np.repeat([1, 0], len(rows)), np.r_[targets, 1 - targets] + 1e-3
                appearance = _regression(0.5 * 4**trust, inputs[np.tile(rows, 2)], sides, weights).decision_function(
                    inputs
                )
                odds = (2 - trust) * appearance + (0.8 - 0.55 * trust) * prior
                # Recentre the log odds, or the rarer class would shrink with each round of self-training.
                odds -= (1 - trust) * np.quantile(odds[rows], 1 - share) * (0 < share < 1)
            found[judged, border] = special.expit(odds[judged] + (1 - trust) * _MISSED_LOG_ODDS[border])
    return np.minimum.accumulate(found, axis=1)


def misplaced(box: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Three boxes that miss the object in `box`: two are shifted, and one is of a wrong size."""
    angles = rng.uniform(0, 2 * np.pi, 2)
    steps = rng.uniform(0.15, 0.5, (2, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
    resized = rng.dirichlet(np.ones(4)) * rng.choice([-rng.uniform(0.4, 0.65), rng.uniform(0.6, 1.6)])
    return geometry.grown(box, np.vstack([np.hstack([-steps, steps]) + rng.normal(0, 0.07, (2, 4)), resized]))


def elsewhere(box: np.ndarray, boxes: np.ndarray, bounds: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
    """A box like `box` that holds next to nothing of any of `boxes`, or None. Most are at about its height."""
    sides = np.minimum(geometry.sides(box), bounds[2:])
    corners = np.column_stack([rng.random(_TRIES) * bounds[2], box[1] + rng.laplace(0, sides[1] / 2, _TRIES)])
    corners[_TRIES // 2 :, 1] = rng.random(_TRIES // 2) * bounds[3]
    corners = np.clip(corners - (sides[0] / 2, 0), 0, bounds[2:] - sides)
    tries = np.hstack([corners, corners + sides])
    return next(iter(tries[geometry.shared_area(tries[:, None], boxes).sum(axis=1) <= 0.1 * sides.prod()]), None)


class BoxFit:
    """Kernel ridge regression, from a descriptor to whether its box misses the object and how each edge should move."""

    def __init__(self, descriptors: np.ndarray, growth: np.ndarray, folds: np.ndarray, count: int) -> None:
        """The samples are labelled boxes, whose `growth` is zero, and `misplaced` ones."""
        self.samples = normalize(descriptors.astype("float32"))
        kernel, targets = self._kernel(descriptors), np.column_stack([growth.any(axis=1) - 0.5, growth.clip(-1, 1)])
        self.weights = np.zeros((count, *targets.shape), "float32")
        for fold, weights in enumerate(self.weights):
            if len(rows := np.flatnonzero(folds != fold)):
                own = kernel[np.ix_(rows, rows)] + _RIDGE * np.eye(len(rows), dtype="float32")
                weights[rows] = linalg.solve(own, targets[rows].astype("float32"), assume_a="pos")

    def _kernel(self, descriptors: np.ndarray) -> np.ndarray:
        return np.exp(_KERNEL_GAMMA * (normalize(descriptors.astype("float32")) @ self.samples.T - 1))

    def __call__(self, descriptors: np.ndarray, folds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The approximate probability that each box misses its object, and the growth of its edges that corrects it."""
        found = (self._kernel(descriptors) @ self.weights)[folds, np.arange(len(folds))].astype(float)
        return np.clip(found[:, 0] + 0.5, 0, 1), found[:, 1:].clip(-0.45, None)
