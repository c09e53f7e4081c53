from typing import Any

import keras

from keras_compnet._core.types import Config, Hook, Shape, Tensor
from keras_compnet.layers.occlusion_reasoning import OcclusionReasoning
from keras_compnet.layers.part_model import PartModel


@keras.saving.register_keras_serializable(package="keras_compnet")
class CompositionalHead(PartModel):
    """`VMFKernel`, `CompositionalMixture`, `OccluderModel` and `OcclusionReasoning`, stacked.

    Maps `(B, H, W, D)` features to `(B, C)` scores. The four are its attributes `kernels`, `mixtures`, `occluders`
    and `reasoning`, and its call takes the last one's arguments. `CompNetHead` is the more accurate head.

    Args:
        num_classes, num_kernels, num_mixtures, num_occluders: `C`, `K`, `M` and `N`.
        kernel_layer, mixture_layer, occluder_layer: Layers of your own, as for `build_compnet`.
        prior, occluder_choice, return_maps: As for `OcclusionReasoning`.
        kernel_regularizer, kernel_constraint, similarity_regularizer: As for `VMFKernel`.
        coefficient_regularizer, coefficient_constraint: As for `CompositionalMixture`.
        **kwargs: Any other keyword argument of those two.

    >>> CompositionalHead(4, num_kernels=8)(keras.ops.ones((2, 3, 5, 16))).shape == (2, 4)
    True
    """

    def __init__(
        self,
        num_classes: int,
        num_kernels: int = 512,
        num_mixtures: int = 4,
        num_occluders: int = 1,
        *,
        kernel_layer: keras.Layer | None = None,
        mixture_layer: keras.Layer | None = None,
        occluder_layer: keras.Layer | None = None,
        prior: float = 0.6,
        occluder_choice: str = "position",
        return_maps: bool = False,
        kernel_regularizer: Hook = None,
        kernel_constraint: Hook = None,
        similarity_regularizer: Hook = None,
        coefficient_regularizer: Hook = None,
        coefficient_constraint: Hook = None,
        **kwargs: Any,
    ) -> None:
        kwargs.update(
            kernel_layer=kernel_layer,
            mixture_layer=mixture_layer,
            occluder_layer=occluder_layer,
            kernel_regularizer=kernel_regularizer,
            kernel_constraint=kernel_constraint,
            similarity_regularizer=similarity_regularizer,
            coefficient_regularizer=coefficient_regularizer,
            coefficient_constraint=coefficient_constraint,
        )
        super().__init__(num_classes, num_kernels, num_mixtures, num_occluders, **kwargs)
        self.reasoning = OcclusionReasoning(
            prior=prior, occluder_choice=occluder_choice, return_maps=return_maps, name="reasoning"
        )

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        self.input_spec = keras.InputSpec(shape=(None, *input_shape[1:]))
        self.reasoning.build(self.output_shapes())

    def call(self, inputs: Tensor, importance: Tensor = None, hidden: Tensor = None) -> Tensor:
        self.regularize(found := self.likelihoods(inputs))
        return self.reasoning([found.objects, found.occluders], importance=importance, hidden=hidden)

    def arguments(self) -> Config:
        return super().arguments() | self.reasoning.arguments()
