"""Layers such as a researcher would write: a subclass of each of ours, and one that only has its shapes."""

import keras
from keras import ops

from keras_compnet import CompositionalMixture, OccluderModel, VMFKernel

register = keras.saving.register_keras_serializable(package="tests")


class _Biased:
    """Adds a trainable bias to each entry of the last axis."""

    def build(self, input_shape):
        super().build(input_shape)
        self.bias = self.add_weight(shape=self.compute_output_shape(input_shape)[-1:], initializer="zeros", name="bias")

    def call(self, inputs):
        return super().call(inputs) + self.bias


@register
class BiasedKernel(_Biased, VMFKernel):
    pass


@register
class BiasedMixture(_Biased, CompositionalMixture):
    pass


@register
class BiasedOccluder(_Biased, OccluderModel):
    pass


@register
class LinearKernel(keras.Layer):
    def __init__(self, units, **kwargs):
        super().__init__(**kwargs)
        self.dense = keras.layers.Dense(units, use_bias=False, kernel_initializer=keras.initializers.HeNormal(0))

    def build(self, input_shape):
        self.dense.build(input_shape)
        self.bias = self.add_weight(shape=(self.dense.units,), initializer="zeros")

    def call(self, inputs):
        return 20 * self.dense(ops.normalize(inputs)) + self.bias


@register
class SoftmaxMixture(keras.Layer):
    def __init__(self, num_classes, **kwargs):
        super().__init__(**kwargs)
        self.num_classes = num_classes

    def build(self, input_shape):
        start = keras.initializers.RandomNormal(stddev=2, seed=0)
        self.logits = self.add_weight(shape=(self.num_classes, 2, input_shape[-1]), initializer=start)
        self.bias = self.add_weight(shape=(2,), initializer="zeros")

    def call(self, inputs):
        return ops.logsumexp(inputs[:, :, :, None, None] + ops.log_softmax(self.logits), axis=-1) + self.bias


@register
class EvenOccluder(keras.Layer):
    def build(self, input_shape):
        self.bias = self.add_weight(shape=(1,), initializer="zeros")

    def call(self, inputs):
        return ops.logsumexp(inputs, axis=-1, keepdims=True) - ops.log(float(inputs.shape[-1])) + self.bias


def subclasses(kernels=32):
    return {
        "kernel_layer": BiasedKernel(kernels),
        "mixture_layer": BiasedMixture(3, 2),
        "occluder_layer": BiasedOccluder(),
    }


def strangers(kernels=32):
    return {"kernel_layer": LinearKernel(kernels), "mixture_layer": SoftmaxMixture(3), "occluder_layer": EvenOccluder()}
