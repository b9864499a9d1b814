"""A multi-agent algorithm's default `gamma` and `gae_lambda`, which follow its env's step limit."""

from canter.steps import Spec

_SHARE_OF_LIMIT, _SHORTEST, _LONGEST = 0.8, 20, 100
_USUAL_GAE_LAMBDA = 0.95


def gamma_for(spec: Spec) -> float:
    """The usual 0.99, or down to 0.95 for short episodes, where a view past their end adds only noise."""
    return round(1 - 1 / _horizon(spec), 4)


def gae_lambda_for(spec: Spec) -> float:
    """Advantages reach a quarter as far as values, from 0.8 up to the usual 0.95."""
    return min(round(1 - 4 / _horizon(spec), 4), _USUAL_GAE_LAMBDA)


def _horizon(spec: Spec) -> float:
    limit = spec.team.step_limit if spec.team else None
    return min(max(_SHARE_OF_LIMIT * limit, _SHORTEST), _LONGEST) if limit else _LONGEST
