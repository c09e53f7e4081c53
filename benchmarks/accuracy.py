"""Compare pooled baselines, the paper's recipe and the default under occlusion; print Markdown tables.

FOLDER holds train/CLASS/*, test/CLASS/* and, optionally, really occluded images in occluded/CLASS/*.
"""

import argparse
import dataclasses
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import keras
import numpy as np

from keras_compnet import FeatureCache, build_compnet, data
from keras_compnet.backbones.caching import fingerprint_of
from keras_compnet.evaluation import compare, pooled_baseline
from keras_compnet.occlusion import KINDS, OcclusionGenerator

# Name -> keyword arguments of build_compnet. Each is adapted, not trained, and compared with ADAPTED.
ABLATIONS: dict[str, dict] = {
    "No whitening": {"whiten": False},
    "Shared kernels": {"class_kernels": False},
    "No norm weighting": {"weight_by_norm": False},
    "No smoothing": {"smoothing": 0.0},
    "One mixture": {"num_mixtures": 1},
    "No discriminant": {"discriminant": False},
    "No colour": {"colour": False},
    "No presence": {"learn_presence": False},
    "Uncalibrated map": {"calibrate_map": False},
    "Sparse, 16 kernels a class": {"kernels_per_class": 16},
}

BASELINES = {
    "Average pool": {"pooling": "average"},
    "Max pool": {"pooling": "max"},
    "Occlusion-trained": {"occlusion_training": True},
}
PAPER, ADAPTED, FITTED = "Paper recipe", "Default, adapt", "Default, fit"
KIND_GROUPS = [("white", "noise"), ("texture", "object"), ("fence", "foliage")]


class SharedPass(FeatureCache):
    """Serves a model that reads only some of the reference's layers from the reference's backbone pass."""

    def __init__(self, directory, reference, probe):
        super().__init__(directory)
        self.reference, self.probe = reference, probe.astype("float32")
        self.expected = keras.tree.flatten(reference.predict_on_batch(self.probe))
        self.fingerprint, self.positions = fingerprint_of(reference), {}

    def fetch(self, extractor, fingerprint, images):
        if fingerprint not in self.positions:
            outputs = keras.tree.flatten(extractor.predict_on_batch(self.probe))
            self.positions[fingerprint] = [self._position(output) for output in outputs]
        if None in self.positions[fingerprint]:
            return super().fetch(extractor, fingerprint, images)
        suffix = ":" + ",".join(map(str, self.positions[fingerprint]))
        keys, entries = super().fetch(self.reference, self.fingerprint, images)
        return [key + suffix for key in keys], [[entry[at] for at in self.positions[fingerprint]] for entry in entries]

    def load(self, keys):
        """A key that ends in `:1` asks for the reference's second output only."""
        names, _, suffixes = zip(*(key.partition(":") for key in keys), strict=True)
        features = super().load(names)
        return [features[int(position)] for position in suffixes[0].split(",")] if suffixes[0] else features

    def _position(self, output):
        for position, expected in enumerate(self.expected):
            if output.shape == expected.shape and np.allclose(output, expected, rtol=1e-3, atol=1e-4):
                return position
        return None


def load(folder, size, class_names=None):
    splits = data.from_folder(folder, image_size=(size, size), class_names=class_names)
    images, labels = zip(*splits.all.as_numpy_iterator(), strict=True)
    return (np.concatenate(images), np.concatenate(labels)), splits.class_names


def train_models(args, train, class_names, seed, directory):
    def build(**settings):
        common = {"class_names": class_names, "input_shape": (args.size, args.size, 3), "seed": seed}
        backbone = keras.saving.load_model(args.backbone) if args.backbone.endswith(".keras") else args.backbone
        return build_compnet(backbone, **common | settings)

    default = build()
    cache = SharedPass(directory, default.extractor, train[0][:1])
    generator = OcclusionGenerator(textures=args.train_textures, objects=args.train_objects)
    models = {}
    for name, options in BASELINES.items():
        log(seed, name)
        models[name] = pooled_baseline(default, *train, occluders=generator, cache=cache, seed=seed, **options)
    variants = {PAPER: {"recipe": "paper"}, ADAPTED: {}, FITTED: {}}
    if args.ablations:
        variants |= {"Last layer only": {"feature_layers": default.extractor.output_names[-1]}} | ABLATIONS
    for name, settings in variants.items():
        log(seed, name)
        keras.utils.set_random_seed(seed)
        model = models[name] = default if name == ADAPTED else build(**settings)
        model.adapt(*train, cache=cache, verbose=0)
        if name in (PAPER, FITTED):
            model.compile()
            model.fit(*train, epochs=args.epochs, batch_size=32, cache=cache, verbose=0)
    return models, cache


def measure(args, directory):
    train, class_names = load(args.folder / "train", args.size)
    test, _ = load(args.folder / "test", args.size, class_names)
    real = args.folder / "occluded"
    occluded = {"any": load(real, args.size, class_names)[0]} if real.is_dir() else None
    generator = OcclusionGenerator(textures=args.textures, objects=args.objects)
    runs = defaultdict(list)
    for seed in args.seeds:
        models, cache = train_models(args, train, class_names, seed, directory)
        log(seed, "scoring")
        options = {"kinds": args.kinds, "max_images": args.max_images, "copies": args.copies, "seed": seed}
        for name, report in compare(
            models, *test, occluders=generator, occluded=occluded, cache=cache, **options
        ).items():
            runs[name].append(report)
        del models, cache
        keras.backend.clear_session()
    return {name: pooled(reports) for name, reports in runs.items()}


def pooled(reports):
    """Joins runs on one test set with several seeds. An image's copies in all runs are resampled together."""
    first = reports[0]
    return dataclasses.replace(
        first,
        outcomes={cell: np.concatenate([run.outcomes[cell] for run in reports]) for cell in first.outcomes},
        pixels={cell: np.sum([run.pixels[cell] for run in reports], axis=0) for cell in first.pixels},
    )


def log(seed, step):
    print(f"seed {seed}: {step}", file=sys.stderr, flush=True)


def print_table(title, reports, columns):
    """`columns` maps each heading to a function of a report."""
    print(f"### {title}\n\n| Method | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, report in reports.items():
        cells = [column(report) for column in columns.values()]
        print(f"| {name} | {' | '.join(f'{cell:.3f}' if isinstance(cell, float) else str(cell) for cell in cells)} |")
    print()


def print_tables(reports):
    adapted = reports[ADAPTED]
    methods = {name: reports[name] for name in [*BASELINES, PAPER, ADAPTED, FITTED]}
    compnets = {name: report for name, report in methods.items() if name not in BASELINES}
    groups = [[kind for kind in group if kind in adapted.kinds] for group in KIND_GROUPS]
    overall = {"Clean": ("clean", None), "Occluded": (None, None)}
    by_level = {level: (level, None) for level in adapted.levels}
    by_group = {", ".join(group).capitalize(): (None, group) for group in groups if group}
    real = {"Really occluded": (None, "real")} if adapted.real_levels else {}

    def columns(method, selections, *leading):
        return {
            heading: lambda report, where=where: getattr(report, method)(*leading, *where)
            for heading, where in selections.items()
        }

    print_table("Accuracy (%)", methods, columns("accuracy", overall | by_level | real))
    print_table("Accuracy by occluder (%)", methods, columns("accuracy", by_group))
    best = max(BASELINES, key=lambda name: reports[name].accuracy().value)
    gains = columns("gain_over", overall | by_group | real, reports[best])
    print_table(f"Gain over the best baseline under occlusion, {best} (points)", compnets, gains)
    print_table("Expected calibration error", methods, columns("calibration_error", overall))

    def auroc(kinds):
        return lambda report: float(np.mean([report.localisation_at("L2", kind).auroc for kind in kinds]))

    maps = {
        "AUROC": auroc(adapted.kinds),
        "IoU": lambda report: report.localisation_at("L2").iou,
        "Clean crop marked": lambda report: f"{report.clean_marked:.1%}",
    }
    by_kind = {f"AUROC, {kind}": auroc([kind]) for kind in adapted.kinds}
    print_table("Localisation at 40-60% cover (AUROC is the mean over kinds)", compnets, maps | by_kind)
    if ablated := {name: report for name, report in reports.items() if name not in methods}:
        changes = columns("gain_over", overall | by_group, adapted)
        title = f'Ablations: change in accuracy from "{ADAPTED}" (points), and localisation'
        print_table(title, ablated, changes | maps)


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add("--backbone", default="hf://timm/resnet18.a1_in1k", help="as for build_compnet, or a .keras file")
    add("--size", type=int, default=224, help="image side in pixels")
    add("--seeds", type=int, nargs="+", default=[0])
    add("--epochs", type=int, default=3)
    add("--kinds", nargs="+", choices=KINDS, default=KINDS)
    add("--textures", type=Path, help="photos for the test's texture occluders (default: drawn)")
    add("--objects", type=Path, help="transparent cut-outs for the test's object occluders (default: drawn)")
    add("--train-textures", type=Path, help="other photos, for the occlusion-trained baseline")
    add("--train-objects", type=Path, help="other cut-outs, for the occlusion-trained baseline")
    add("--max-images", type=int, help="score a random subset of test/")
    add("--copies", type=int, help="occluded copies of each test image (default: one for each kind and level)")
    add("--ablations", action="store_true", help="also score the variants listed at the top of this script")
    add("--cache", type=Path, help="keep backbone features here for later runs (default: a temporary folder)")
    return parser.parse_args(argv)


def main(argv=None):
    args = parse(argv)
    with tempfile.TemporaryDirectory() as scratch:
        reports = measure(args, args.cache or scratch)
    print(f"## {args.folder.resolve().name}, {Path(args.backbone).name}\n")
    print(
        f"Seeds: {', '.join(map(str, args.seeds))}. Brackets are 95% intervals, resampled by source image. "
        f"Textures are {'photos' if args.textures else 'drawn'} and objects are "
        f"{'cut-outs' if args.objects else 'drawn'}. The paper recipe and the fitted default train for "
        f"{args.epochs} epochs.\n"
    )
    print_tables(reports)


if __name__ == "__main__":
    main()
