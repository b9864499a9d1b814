"""Converting one kind of actor's weights to another's. All kinds differ only in their last layer."""

from typing import Any

import numpy as np

from canter.algorithms import Algorithm
from canter.networks.heads import Actor, AnyActor, DeterministicActor, GaussianActor
from canter.networks.recurrent import RecurrentActor
from canter.runs.tensor_file import Tensors
from canter.steps import Spec
from canter.training.action_bounds import change_of_bounds
from canter.training.warm_start.source import LEAST_STD, WarmStart


def last_layer(start: WarmStart, actor: AnyActor | RecurrentActor, algorithm: Algorithm, spec: Spec) -> Tensors:
    """The last layer and `log_std` with which `actor`, whose leaves are names, acts as the source does."""
    source, cls = start.layout.policy, type(algorithm)
    theirs: Any = source.network.mlp.layers[-1]
    # With the bias as a last column, each output is one row.
    rows = np.column_stack([start.tensors[theirs.weight], start.tensors[theirs.bias]])
    means, spreads = np.split(rows, [spec.n_action_features])
    log_std, found = start.log_std_for(cls), {}
    if keeps_units(start, spec):
        gain, shift = change_of_bounds(start.spec, spec)
        means, log_std = means * gain[:, None], log_std + np.log(gain)
        means[:, -1] += shift
        log_std = log_std if start.is_by(cls) else np.maximum(log_std, np.log(LEAST_STD))  # Of the new bounds too.
    if isinstance(actor, Actor | RecurrentActor) and actor.log_std is not None:
        usual = start.log_std_init_for(cls)
        asked = getattr(algorithm, "log_std_init", usual)
        found[str(actor.log_std)] = log_std + (0 if asked == usual else asked - round(float(log_std.mean()), 2))
    if isinstance(actor, Actor | RecurrentActor | DeterministicActor):
        spreads = spreads[:0]
    elif type(actor) is not type(source):
        spreads = np.zeros_like(means)
        spreads[:, -1] = actor.output_for(log_std) if isinstance(actor, GaussianActor) else log_std
    rows = np.concatenate([means, spreads])
    ours: Any = actor.network.mlp.layers[-1]
    return found | {ours.weight: rows[:, :-1], ours.bias: rows[:, -1]}


def keeps_units(start: WarmStart, spec: Spec) -> bool:
    """Whether other bounds can be made up for. After a tanh they cannot."""
    return spec.action_kind == "continuous" and start.origin.tanh_mean is False
