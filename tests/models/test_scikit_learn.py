"""The example of docs/tuning.md, which `test_docs.py` also runs."""

import keras
import numpy as np
import pytest
from conftest import make_model
from sklearn.model_selection import cross_val_score


@pytest.mark.slow
def test_cross_validation_through_keras_s_wrapper(drawn):
    def classifier(X, y):
        compnet = make_model()
        compnet.adapt(X.reshape(-1, *compnet.image_shape), y, verbose=0)
        model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Reshape(compnet.image_shape), compnet])
        model.compile(keras.optimizers.Adam(3e-4), "categorical_crossentropy")
        return model

    rows, names = drawn[0].reshape(48, -1), np.array(["tram", "bus", "van"])[drawn[1]]
    wrapper, options = keras.wrappers.SKLearnClassifier(classifier), {"cv": 2, "params": {"verbose": 0}}
    assert cross_val_score(wrapper, rows, names, error_score="raise", **options).min() > 0.95
    # No fold has learnt from another's images.
    assert cross_val_score(wrapper, rows, np.random.default_rng(0).permutation(names), **options).mean() < 0.6
