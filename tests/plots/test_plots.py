import io
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from keras_compnet import plots
from keras_compnet.evaluation import evaluate, pooled_baseline

pytestmark = pytest.mark.tensorflow

AWKWARD = r"_$\frac$ <b>"


def rendered(figure):
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=60)
    return np.asarray(Image.open(buffer).convert("RGB")).astype(int)


def tiles(figure):
    """The centre pixel of each tile, as (rows, columns, 3)."""
    return np.asarray(figure.axes[0].images[0].get_array())[50::100, 50::100]


def row_labels(figure):
    return [label.get_text() for label in figure.axes[0].get_yticklabels()]


def legend(axes):
    return [text.get_text() for text in axes.get_legend().get_texts()]


class Scripted:
    """A model whose explanation is read off the image's grey value, so the right picture is known."""

    class_names, num_classes = [AWKWARD, "bus"], 2
    heads = [SimpleNamespace(num_kernels=5, num_mixtures=2)]

    def explain(self, images, cache=None):
        grey, count = images[:, 0, 0, 0].astype(int), len(images)
        parts = np.zeros((count, 8, 8), int)
        parts[:, 5, 2] = 3
        occlusion = np.zeros(images.shape[:3])
        occlusion[:, :, 16:] = 1
        return SimpleNamespace(
            labels=grey % 2,
            probabilities=np.eye(2)[grey % 2] * 0.5 + 0.25,
            mixtures=(grey >= 30).astype(int),
            occlusion=occlusion,
            occluded_fraction=grey / 100,
            rejected=grey == 1,
            parts=parts,
            part_similarity=np.broadcast_to(grey[:, None, None] / 100, parts.shape),
            evidence=np.where(parts == 3, 189.0, 1.0),
        )


GREYS = np.broadcast_to(np.arange(40, dtype="uint8")[:, None, None, None], (40, 32, 32, 3))


@pytest.fixture(scope="module")
def report(adapted_model, drawn):
    return evaluate(adapted_model, *drawn, kinds=["white", "noise"], max_images=12, verbose=0)


def test_a_map_beside_its_image_leaves_the_image_as_it_is():
    canvas, shown = plots.overlays(Scripted(), GREYS[:1], beside=True).axes[0].images
    width = GREYS.shape[2]
    np.testing.assert_array_equal(canvas.get_array()[:, :width], GREYS[0])
    np.testing.assert_array_equal(shown.get_array(), Scripted().explain(GREYS[:1]).occlusion[0])
    left, right = shown.get_extent()[:2]
    assert left > width - 0.5 and (right - left, right) == (width, shown.axes.get_xlim()[1])


def test_overlays_caption_each_image_and_tint_only_the_hidden_half():
    figure = plots.overlays(Scripted(), GREYS[:3], columns=2)
    assert [axes.get_title() for axes in figure.axes[:2]] == [
        f"{AWKWARD} 75%\n0% hidden",
        "bus 75%\n1% hidden, rejected",
    ]
    pixels = rendered(figure)
    to_figure = figure.axes[0].transData + figure.transFigure.inverted()
    visible, hidden = (
        pixels[int((1 - y) * pixels.shape[0]), int(x * pixels.shape[1])]
        for x, y in to_figure.transform([(6, 16), (26, 16)])
    )
    assert visible.max() == 0 and hidden[0] > 120 > hidden[1]


def test_evidence_boxes_the_cell_of_the_leading_kernel():
    panel = plots.evidence(Scripted(), GREYS[:1]).axes[0]
    assert legend(panel) == ["kernel 3: 75%", "kernel 0: 25%"]
    assert panel.patches[0].get_bbox().bounds == (7.5, 19.5, 4, 4)


def test_kernel_patches_are_the_closest_ones_centred_on_their_cell():
    images = GREYS.copy()
    images[:, 20:24, 8:12, 1] = 200
    figure = plots.kernel_patches(Scripted(), images, count=3)
    assert [label.split("\n")[0] for label in row_labels(figure)] == ["kernel 3", "kernel 0"]
    assert tiles(figure)[0, :, 0].tolist() == [39, 38, 37]
    assert tiles(figure)[0, :, 1].min() > 170 > 50 > tiles(figure)[1, :, 1].max()


def test_a_listed_kernel_that_wins_nothing_is_marked():
    figure = plots.kernel_patches(Scripted(), GREYS, kernels=[4, 0])
    assert [text.get_text() for text in figure.axes[0].texts] == ["unused"]
    assert (tiles(figure)[0] == 255).all() and tiles(figure)[1].max() == 39


def test_mixture_rows_hold_the_least_hidden_correct_images():
    labels = np.arange(40) % 2
    labels[0] = 1
    figure = plots.mixture_images(Scripted(), GREYS, np.eye(2)[labels], count=2)
    assert tiles(figure)[..., 0].tolist() == [[2, 4], [30, 32], [1, 3], [31, 33]]
    assert row_labels(figure)[0] == f"{AWKWARD}\nmixture 0 (n = 14)"
    assert rendered(figure).min() < 50
    assert len(row_labels(plots.mixture_images(Scripted(), GREYS, classes=["bus"]))) == 2


@pytest.mark.slow
def test_a_real_model_gives_the_same_pictures_from_arrays_and_datasets(adapted_model, drawn):
    images, labels = drawn
    dataset = tf.data.Dataset.from_tensor_slices((images.astype("float32"), labels)).batch(32)
    for ours, theirs in [
        (plots.kernel_patches(adapted_model, images), plots.kernel_patches(adapted_model, dataset)),
        (plots.mixture_images(adapted_model, images, labels), plots.mixture_images(adapted_model, dataset)),
    ]:
        np.testing.assert_array_equal(tiles(ours), tiles(theirs))
        assert tiles(ours).std() > 0
    found = adapted_model.explain(images[:2])
    for plot in (plots.overlays, plots.evidence):
        np.testing.assert_array_equal(
            rendered(plot(adapted_model, images[:2])), rendered(plot(adapted_model, images[:2] * 1.0, found))
        )


def test_charts_draw_the_reports_numbers(report, adapted_model, drawn):
    pooled = evaluate(pooled_baseline(adapted_model, *drawn), *drawn, levels=["L2"], max_images=6, verbose=0)
    figure = plots.accuracy_by_occlusion({AWKWARD: report, "pooled": pooled}, kind="noise")
    ours, theirs = figure.axes[0].lines
    expected = [report.accuracy(level, "noise").value for level in ("clean", "L1", "L2", "L3")]
    assert list(ours.get_ydata()) == expected and list(theirs.get_xdata()) == [0, 2]
    assert legend(figure.axes[0]) == [AWKWARD, "pooled"] and rendered(figure).std() > 0

    by_kind = plots.roc_curves(report).axes[0]
    assert [label.split()[0] for label in legend(by_kind)] == ["white", "noise", "all"]
    np.testing.assert_array_equal(by_kind.lines[1].get_ydata(), report.localisation["white"].true_positive_rate)
    by_model = plots.roc_curves({"ours": report, "pooled": pooled}).axes[0]
    assert legend(by_model) == [f"ours (AUROC {report.localisation['all'].auroc:.2f})"]
    with pytest.raises(ValueError, match="occlusion maps"):
        plots.roc_curves(pooled)


def test_levels_of_one_name_must_agree(report, adapted_model, drawn):
    other = evaluate(adapted_model, *drawn, kinds="white", levels={"L1": (0.05, 0.15)}, max_images=4, verbose=0)
    assert plots.accuracy_by_occlusion(other).axes[0].get_xticklabels()[1].get_text() == "L1\n5–15%"
    with pytest.raises(ValueError, match="mean the same"):
        plots.accuracy_by_occlusion({"a": report, "b": other})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: plots.overlays(model, GREYS[0]), r"image\[None\]"),
        (lambda model: plots.overlays(model, GREYS.repeat(3, 0)), "at most 100"),
        (lambda model: plots.evidence(model, GREYS[:2], model.explain(GREYS[:3])), "that of `images`"),
        (lambda model: plots.kernel_patches(model, GREYS, kernels=[5]), "from 0 to 4"),
        (lambda model: plots.kernel_patches(model, GREYS, kernels=[]), "from 0 to 4"),
        (lambda model: plots.kernel_patches(model, GREYS, count=17), "at most 16"),
        (lambda model: plots.kernel_patches(model, GREYS[:0]), "no images"),
        (lambda model: plots.mixture_images(model, GREYS, classes=["buss"]), "Did you mean 'bus'"),
        (lambda model: plots.accuracy_by_occlusion({}), "non-empty dict"),
        (lambda model: plots.roc_curves(model), "must be a Report"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(Scripted())


@pytest.mark.parametrize("name", ["bus", "Articulated Motorway Maintenance Wagon"])
@pytest.mark.parametrize("plot", [plots.overlays, plots.evidence, plots.kernel_patches, plots.mixture_images])
def test_no_text_is_cut_off(plot, name):
    model = Scripted()
    model.class_names = [name, "car"]
    figure = plot(model, GREYS[::7])
    figure.savefig(io.BytesIO(), format="png")
    figure.set_layout_engine("none")
    drawn, (width, height) = figure.get_tightbbox(), figure.get_size_inches()
    assert min(drawn.x0, drawn.y0, width - drawn.x1, height - drawn.y1) >= 0
