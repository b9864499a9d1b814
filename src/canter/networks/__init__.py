"""Equinox networks for writing algorithms. All accept inputs with any number of leading batch axes."""

from canter.networks.encoders import Network
from canter.networks.heads import (
    Actor,
    ActorCritic,
    Critic,
    DeterministicActor,
    GaussianActor,
    QNetwork,
    SquashedActor,
    TwinCritic,
    choose,
)
from canter.networks.layers import MLP, Architecture

__all__ = [
    "MLP",
    "Actor",
    "ActorCritic",
    "Architecture",
    "Critic",
    "DeterministicActor",
    "GaussianActor",
    "Network",
    "QNetwork",
    "SquashedActor",
    "TwinCritic",
    "choose",
]
