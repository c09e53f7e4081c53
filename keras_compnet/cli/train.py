"""`keras-compnet train`."""

import math
from argparse import Namespace
from pathlib import Path

import keras

from keras_compnet import CompNet, FeatureCache, build_compnet
from keras_compnet.data import Splits
from keras_compnet.occlusion.generator import Occluders, generator_of
from keras_compnet.saving.outputs import Output, claiming

from . import inputs
from .checkpoints import Checkpoints, fingerprint

# These do not change the fitted weights (pictures are compared by content). Any other option prevents a resume.
_IGNORED_ON_RESUME = {
    "data",
    "frames",
    "columns",
    "split",
    "label_format",
    "occluders",
    "out",
    "reject",
    "restart",
    "skip_broken",
    "quiet",
    "traceback",
}


def run(arguments: Namespace) -> str:
    with claiming(arguments.out) as output:
        return _train(arguments, output)


def _train(arguments: Namespace, output: Output) -> str:
    if arguments.validation_split is None:
        arguments.validation_split = 0.2 if arguments.reject else 0.0
    source = inputs.locate_data(arguments.data, inputs.split_of(arguments))
    pictures = arguments.occluders or []
    occluders = generator_of(pictures or None)
    keras.utils.set_random_seed(arguments.seed)

    annotations = inputs.read_frames(source, arguments, arguments.classes)
    if arguments.detector and annotations is None:
        raise ValueError(f"--detector needs frames with a box around each object, and {source} has no such labels.")
    backbone, options = inputs.load_backbone(arguments)
    image_size = _image_size(arguments.image_size, backbone)
    splits = inputs.load_data(
        source,
        annotations,
        arguments.columns,
        arguments.visible_only,
        class_names=arguments.classes,
        image_size=image_size,
        batch_size=arguments.batch_size,
        validation_split=arguments.validation_split,
        seed=arguments.seed,
        skip_broken=arguments.skip_broken,
    )
    if arguments.reject and splits.validation is not None:
        _check_rejection_rate(arguments.reject, sum(len(labels) for _, labels in splits.validation))
    print(f"{len(splits.class_names)} class{'es' * (len(splits.class_names) > 1)} in {source}: {splits.class_names}")

    settings = {name: value for name, value in vars(arguments).items() if name not in _IGNORED_ON_RESUME}
    checkpoints = Checkpoints(
        arguments.out, fingerprint(settings, splits, map(Path, [arguments.backbone, arguments.weights, *pictures]))
    )
    if restored := None if arguments.restart else checkpoints.restore():
        model, epoch = restored
        print(f"Resuming after epoch {epoch} of {arguments.epochs}, from {checkpoints.root}")
    else:
        options |= {"input_shape": (*image_size, 3), "recipe": arguments.recipe, "seed": arguments.seed}
        model = build_compnet(backbone, class_names=splits.class_names, detector=arguments.detector, **options)
        epoch = 0
        model.compile()
        checkpoints.start()
    summary = _fit(model, epoch, splits, occluders, checkpoints, arguments)
    with output.replacing(arguments.out, scratch=checkpoints.folder) as partial:
        # `model.save` would stage the file a second time.
        keras.saving.save_model(model, partial)
    checkpoints.remove()
    return "\n".join([*summary, f"Saved {arguments.out}"])


def _check_rejection_rate(rate: float, held_out: int) -> None:
    """Refuses too few validation images now, since `calibrate_rejection` would do so only after the training."""
    if (held_out + 1) * rate < 1 - 1e-9:
        raise ValueError(
            f"--reject {rate} needs about {1 / rate:.0f} validation images, but there are {held_out}. "
            "Add photos, or raise --reject or --validation-split."
        )


def _image_size(side: int | None, backbone: str | keras.Model) -> tuple[int, ...]:
    if side:
        return side, side
    shape = getattr(backbone, "input_shape", ())
    return shape[1:3] if len(shape) == 4 and None not in shape[1:3] else (224, 224)


def _fit(
    model: CompNet, done: int, splits: Splits, occluders: Occluders, checkpoints: Checkpoints, arguments: Namespace
) -> list[str]:
    """Takes the model from `done` epochs to the end, and returns the lines of the summary."""
    cache = FeatureCache(checkpoints.folder / "features")
    verbose = 0 if arguments.quiet else "auto"

    def checkpoint(epoch: int, logs: dict) -> None:
        if not math.isfinite(logs["loss"]):
            raise ValueError(f"The loss is {logs['loss']} in epoch {epoch + 1}. Check --weights and --preprocessing.")
        checkpoints.save(model, epoch + 1)

    if not (resumed := model.adapted):
        model.adapt(splits.train, occluders=occluders, batch_size=arguments.batch_size, cache=cache, verbose=verbose)
        checkpoints.save(model, 0)
    if done < arguments.epochs:
        model.fit(
            splits.train,
            validation_data=splits.validation,
            epochs=arguments.epochs,
            initial_epoch=done,
            callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=checkpoint)],
            # A checkpoint does not hold the occluder pictures, so a resumed run needs them again.
            occluders=occluders if resumed and arguments.occluders else None,
            cache=cache,
            verbose=verbose,
        )
    summary = []
    if splits.validation is not None:
        right = [
            hit
            for images, labels in splits.validation.as_numpy_iterator()
            for hit in model.explain(images, cache=cache).labels == labels
        ]
        summary.append(f"Validation accuracy: {sum(right) / len(right):.1%} of {len(right)} images")
    if arguments.reject:
        model.calibrate_rejection(splits.validation, false_rejection_rate=arguments.reject)
        summary.append(f"Rejection threshold: {model.rejection_threshold:.4f}")
    return summary
