"""The config keys of every algorithm that trains networks."""

from dataclasses import dataclass
from typing import Annotated, Literal

import equinox as eqx
import optax

from canter.algorithms.base import Algorithm
from canter.algorithms.parts.optimize import Model, Optimizer, Trained
from canter.config.kinds import NonNegative, Own, Sizes
from canter.errors import InvalidHyperparameter
from canter.networks import Architecture
from canter.networks.layers import Activation

_OWN_ENCODER = Own("a function from (key, observation_space) to an Equinox module")
OWN_OPTIMIZER = Own("an Optax optimizer or a function from a learning rate to one", optax.GradientTransformation)
OptimizerChoice = Annotated[Literal["adam", "rmsprop", "sgd"], OWN_OPTIMIZER]


@dataclass(frozen=True, kw_only=True)
class NeuralAlgorithm(Algorithm):
    """An algorithm with the keys of networks and their optimizer. Each network is an `encoder`, then `hidden_sizes`."""

    learning_rate: NonNegative = 3e-4
    optimizer: OptimizerChoice = "adam"
    encoder: Annotated[Literal["auto", "flat"], _OWN_ENCODER] = "auto"
    hidden_sizes: Sizes = (64, 64)
    activation: Activation = "relu"

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.encoder, eqx.Module):
            raise InvalidHyperparameter(
                "encoder is a module, but must be what makes one: its class, or `lambda key, space: module`."
            )

    @property
    def architecture(self) -> Architecture:
        """What the keys say of a network's layers."""
        return Architecture(self.hidden_sizes, self.activation, encoder=self.encoder)

    def trained(self, model: Model, **settings: float) -> Trained[Model]:
        """`model` with a fresh state of the configured optimizer. `settings` are those of `Optimizer`."""
        return Optimizer(self.optimizer, **settings).start(model)
