"""Equinox networks for algorithms to build on. All take inputs with any leading axes."""

from canter.networks.encoders import Network
from canter.networks.heads import Actor, Critic, QNetwork, SquashedActor
from canter.networks.layers import MLP, Architecture

__all__ = ["MLP", "Actor", "Architecture", "Critic", "Network", "QNetwork", "SquashedActor"]
