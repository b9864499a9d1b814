"""Equinox networks for algorithms to build on. All take inputs with any leading axes."""

from canter.networks.heads import Actor, Critic, QNetwork, SquashedActor
from canter.networks.torso import MLP, Architecture, Network

__all__ = ["MLP", "Actor", "Architecture", "Critic", "Network", "QNetwork", "SquashedActor"]
