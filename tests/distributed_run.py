"""Adapts and trains a small model, and saves what the distribution tests compare.

python distributed_run.py single|mirrored|devices OUT, or: process OUT INDEX PORT
"""

import contextlib
import os
import sys

mode, out, *worker = sys.argv[1:]
if mode == "mirrored":
    import tensorflow as tf

    halves = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], halves)
elif mode == "devices":
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
elif mode == "process":
    import jax

    address = f"127.0.0.1:{worker[1]}"
    jax.distributed.initialize(address, 2, int(worker[0]), coordinator_bind_address=address)

import keras  # noqa: E402
import numpy as np  # noqa: E402
from conftest import FEW_FENCES, draw_stripes, make_backbone, make_model  # noqa: E402

if mode in ("devices", "process"):
    keras.distribution.set_distribution(keras.distribution.DataParallel())
scope = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope if mode == "mirrored" else contextlib.nullcontext
size = (int(os.environ.get("SIDE", 32)),) * 2
for setting in FEW_FENCES:
    setattr(*setting)
images, labels = draw_stripes(size=size)
with scope():
    options = {"feature_layers": "coarse", "trainable_backbone": True, "temperature": 0.2, "weight_decay": 0.01}
    # Where two mixtures tie, rounding picks the one that learns, and the calibration follows.
    model = make_model(backbone=make_backbone(size), num_mixtures=1, **options)
    model.compile(keras.optimizers.SGD(0.02))

if mode == "process":
    import tensorflow as tf

    # Keras splits only tf.data pipelines among processes. Like our loaders', this one maps its batches.
    def data(count):
        batches = tf.data.Dataset.from_tensor_slices((images[:count], labels[:count])).batch(16)
        # The closed-form fit draws its sample of cells batch by batch, so it gets the other runs' batch size.
        return {"x": batches.map(lambda *parts: parts), "batch_size": 16}
else:

    def data(count):
        return {"x": images[:count], "y": labels[:count], "batch_size": 16}


# Users call `fit` both inside the scope and outside it.
with scope() if size[0] > 32 else contextlib.nullcontext():
    history = model.fit(**data(48), epochs=2, shuffle=False, verbose=0).history
try:
    if mode != "single":
        model.fit(**data(47), verbose=0)
    uneven = ""
except ValueError as error:
    uneven = str(error)
weights = {f"{'trained' if one.trainable else 'state'}_{at}": one.numpy() for at, one in enumerate(model.weights)}
learnt = [layer.ready for layer in (model.fence_finder, model.map_refiner) if layer is not None]
np.savez(out, learnt=sum(learnt), uneven=uneven, occlusion=model.explain(images[:3]).occlusion, **history, **weights)
