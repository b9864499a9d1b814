"""The config keys of every algorithm that trains networks."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, Self

import equinox as eqx
import optax

from canter.algorithms.base import Algorithm
from canter.algorithms.parts.optimize import Model, Optimizer, Trained
from canter.config.kinds import NonNegative, Own, Sizes
from canter.errors import InvalidHyperparameter
from canter.networks import Architecture
from canter.networks.layers import Activation
from canter.networks.sizes import hidden_sizes_for, image_side
from canter.steps import Spec

OWN_ENCODER = Own("a function from (key, observation_space) to an Equinox module")
OWN_OPTIMIZER = Own("an Optax optimizer or a function from a learning rate to one", optax.GradientTransformation)
OptimizerChoice = Annotated[Literal["adam", "radam", "rmsprop", "sgd"], OWN_OPTIMIZER]
Auto = Literal["auto"]


@dataclass(frozen=True, kw_only=True)
class NeuralAlgorithm(Algorithm):
    """The base class of algorithms that train neural networks, with the config keys of networks and optimizer.

    Each network is an `encoder`, followed by the layers of `hidden_sizes` and an output layer.

    Args:
        learning_rate: The optimizer's step size. A plain number holds it constant.
        optimizer: The optimizer, by name. In Python it may also be an Optax optimizer, or a function from a learning
            rate to one.
        encoder: What turns an observation into features. `"auto"` puts images through convolutions and flattens the
            rest, and `"flat"` flattens everything. In Python it may also be a function that builds your own module.
        hidden_sizes: The widths of each network's hidden layers, after the encoder. `"auto"` chooses them by the size
            of the observation and the action.
        activation: The activation function of the hidden layers. `"auto"` is ReLU if the observation has images, and
            otherwise tanh.
    """

    widths: ClassVar[tuple[int, int, int]] = (64, 128, 256)
    """The layer widths that `hidden_sizes="auto"` gives a small, a medium and a large problem."""

    learning_rate: NonNegative = 3e-4
    optimizer: OptimizerChoice = "adam"
    encoder: Annotated[Literal["auto", "flat"], OWN_ENCODER] = "auto"
    hidden_sizes: Sizes | Auto = (64, 64)
    activation: Activation | Auto = "relu"

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.encoder, eqx.Module):
            raise InvalidHyperparameter(
                "encoder is a module, but must be what makes one: its class, or `lambda key, space: module`."
            )

    def sized_for(self, spec: Spec) -> Self:
        """Return this algorithm with an `"auto"` `activation` and `hidden_sizes` resolved.

        The actor and the critic are each sized by the entries that it reads.

        Args:
            spec: The env's spaces.
        """
        roles = self.roles(spec)
        actors, critics = map(self._auto_sizes, roles)
        found: dict[str, Any] = {}
        if self.activation == "auto":
            found["activation"] = "relu" if any(map(self._has_images, roles)) else "tanh"
        if self.hidden_sizes == "auto":
            found["hidden_sizes"] = actors
            if critics != actors and getattr(self, "critic_hidden_sizes", ()) is None:
                found["critic_hidden_sizes"] = critics
        return replace(self, **found)

    def _has_images(self, spec: Spec) -> bool:
        return self.encoder != "flat" and image_side(spec) > 0

    def _auto_sizes(self, spec: Spec) -> tuple[int, ...]:
        return hidden_sizes_for(spec, self._has_images(spec), self.widths)

    @property
    def architecture(self) -> Architecture:
        """The `Architecture` that the network keys describe. Before `sized_for`, `"auto"` is as for a small problem."""
        sizes = self.widths[:1] * 2 if self.hidden_sizes == "auto" else self.hidden_sizes
        return Architecture(sizes, "tanh" if self.activation == "auto" else self.activation, encoder=self.encoder)

    def trained(self, model: Model, **settings: float) -> Trained[Model]:
        """Pair a model with a fresh state of the configured optimizer.

        Args:
            model: Any pytree of arrays, such as an Equinox module.
            **settings: Further arguments of `Optimizer`: `eps` and `momentum`.

        Returns:
            A `Trained`, which `descend` takes gradient steps on.
        """
        return Optimizer(self.optimizer, **settings).start(model)
