"""The equations in float64, written the slow and obvious way, with no code from the library."""

import numpy as np
from scipy import special


def log_normalizer(concentration, dimension):
    """From the power series of the Bessel function, summed in log space."""
    terms = np.arange(4000)
    half = np.log(np.asarray(concentration, float)[..., None] / 2)
    series = 2 * terms * half - special.gammaln(terms + 1) - special.gammaln(terms + dimension / 2)
    return np.log(2) + dimension / 2 * np.log(np.pi) + special.logsumexp(series, axis=-1)


def unit(vectors):
    vectors = np.asarray(vectors, float)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-6)


def likelihoods(features, directions, concentration, alpha, beta):
    """E, O and the largest cosine."""
    cosines = unit(features) @ directions
    densities = concentration * cosines - log_normalizer(concentration, len(directions))
    objects = special.logsumexp(densities[:, :, :, None, None] + np.log(alpha), axis=-1)
    occluders = special.logsumexp(densities[:, :, :, None] + np.log(beta), axis=-1)
    return objects, occluders, cosines.max(axis=-1)


def reason(objects, occluders, prior, choice, importance=None, hidden=None):
    """Scores, the winner's map, each class's best mixture and its likelihood where not occluded."""
    count, height, width, classes, mixtures = objects.shape
    importance = np.ones((count, height, width)) if importance is None else importance
    hidden = np.zeros((count, height, width), bool) if hidden is None else hidden.astype(bool)
    scores, best, visible = (np.zeros((count, classes)) for _ in range(3))
    maps = np.zeros((count, classes, height, width))
    for image, label in np.ndindex(count, classes):
        rivals = np.moveaxis(occluders[image], -1, 0) if choice == "image" else [occluders[image].max(axis=-1)]
        options = []
        for mixture in range(mixtures):
            likelihood = objects[image, :, :, label, mixture]
            for rival in rivals:
                seen, blocked = likelihood + np.log(1 - prior), rival + np.log(prior)
                occluded = hidden[image] | (blocked > seen)
                score = np.average(np.where(occluded, blocked, seen), weights=importance[image])
                posterior = np.where(hidden[image], 1, special.expit(blocked - seen))
                options.append((score, mixture, np.mean(likelihood * ~occluded), posterior))
        where = image, label
        scores[where], best[where], visible[where], maps[where] = max(options, key=lambda option: option[0])
    return {
        "scores": scores,
        "occlusion": maps[np.arange(count), scores.argmax(axis=1)],
        "mixtures": best,
        "visible_likelihood": visible,
    }


def cross_entropy(logits, labels):
    return -special.log_softmax(logits, axis=1)[np.arange(len(labels)), labels].mean()
