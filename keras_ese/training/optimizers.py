"""The default optimizers."""

import re
from collections.abc import Sequence
from typing import Any

import keras

from keras_ese.models.keras_internals import get_variable_index
from keras_ese.training.options import ResolvedModelOptions

# `Segmenter.fit` adds the default learning rate schedule only for an optimizer with this name.
SCHEDULED_OPTIMIZER_NAME = "scheduled"

_MOMENTUM = 0.9
_PRETRAINED_LEARNING_RATE_MULTIPLIER = 0.05


@keras.saving.register_keras_serializable("keras_ese")
class GentleMuon(keras.optimizers.Muon):
    """Muon, except that pretrained layers use AdamW with a reduced learning rate.

    Args:
        *args: Arguments of `keras.optimizers.Muon`.
        pretrained: The names of the pretrained layers.
        **kwargs: Arguments of `keras.optimizers.Muon`.
    """

    def __init__(self, *args: Any, pretrained: Sequence[str] = (), **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._pretrained_layer_names = frozenset(pretrained)
        # Muon uses AdamW for each variable whose path matches a pattern in `exclude_layers`.
        self._configured_exclude_layers = list(self.exclude_layers)
        if pretrained:
            names = "|".join(map(re.escape, pretrained))
            self.exclude_layers: list[str] = [*self.exclude_layers, f"(^|/)({names})(/|$)"]

    def _is_pretrained(self, variable: keras.Variable) -> bool:
        return not self._pretrained_layer_names.isdisjoint(variable.path.split("/"))

    def build(self, variables: Sequence[keras.Variable]) -> None:
        self._learning_rate_multipliers = tuple(
            _PRETRAINED_LEARNING_RATE_MULTIPLIER if self._is_pretrained(variable) else 1
            for variable in variables
        )
        super().build(variables)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        multiplier = self._learning_rate_multipliers[get_variable_index(self, variable)]
        super().update_step(gradient, variable, multiplier * learning_rate)

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "exclude_layers": list(self._configured_exclude_layers),
            "pretrained": sorted(self._pretrained_layer_names),
        }


def create_default_optimizer(
    options: ResolvedModelOptions, pretrained_layer_names: Sequence[str]
) -> keras.Optimizer:
    """Create the optimizer that `options.optimizer` names.

    Args:
        options: The optimizer's name, learning rate and weight decay.
        pretrained_layer_names: The names of the layers that have ImageNet weights.

    Returns:
        For `"muon"`, Muon on the hidden kernels and AdamW on all other variables. For `"sgd"`,
        SGD with momentum, as in the papers.
    """
    if options.optimizer == "sgd":
        return keras.optimizers.SGD(
            options.learning_rate,
            _MOMENTUM,
            # The papers add weight decay to the gradient, where momentum amplifies it. Keras
            # applies it directly to the weights.
            weight_decay=options.weight_decay / (1 - _MOMENTUM),
            global_clipnorm=35,
            name=SCHEDULED_OPTIMIZER_NAME,
        )
    return GentleMuon(
        options.learning_rate,
        adam_beta_2=0.99,
        adam_weight_decay=0.0,
        weight_decay=options.weight_decay,
        momentum=_MOMENTUM,
        ns_steps=4,
        exclude_layers=["output_"],
        pretrained=pretrained_layer_names,
        name=SCHEDULED_OPTIMIZER_NAME,
    )
