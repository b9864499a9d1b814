"""Equinox networks for algorithms to build on. All take inputs with any leading axes."""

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
