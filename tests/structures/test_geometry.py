import numpy as np

from keras_compnet.structures import geometry


def test_a_map_moves_between_boxes_as_a_plane_does():
    rng = np.random.default_rng(0)
    for _ in range(10):
        source = np.r_[rng.uniform(-9, 0, 2), rng.uniform(20, 30, 2)]
        target = np.r_[rng.uniform(4, 9, 2), rng.uniform(10, 16, 2)]

        def plane(box, rows, columns):
            y, x = (box[at] + (np.arange(n) + 0.5) / n * (box[at + 2] - box[at]) for at, n in ((1, rows), (0, columns)))
            return 2 * y[:, None] - 3 * x

        np.testing.assert_allclose(
            geometry.resampled(plane(source, 7, 9), source, target, (5, 4)), plane(target, 5, 4), atol=1e-4
        )
        np.testing.assert_allclose(geometry.grown(target, geometry.growth(target, source)), source)
        assert not geometry.resampled(np.ones((3, 3)), source, target + 40, (4, 4)).any()
