"""The algorithm that a checkpoint describes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from canter.algorithms import Algorithm
from canter.algorithms.registry import STARTING_KEYS, algorithm_class, algorithm_named
from canter.config.hints import refuse_other_meanings
from canter.config.implied import with_implied
from canter.config.kinds import check_keys, field_kinds, holds_own_code, own_keys, own_name
from canter.config.schedule import Schedule
from canter.errors import CheckpointError, InvalidHyperparameter, RlError
from canter.training.checkpoint.file import Header


def retuned(algorithm: Algorithm, config: Mapping[str, Any]) -> Algorithm:
    """The algorithm with a resumed run's changes to its float hyperparameters.

    Other keys decide shapes or how steps are counted, and so must stay as they were.
    """
    check_keys(config, field_kinds(type(algorithm)), algorithm.name)
    refuse_other_meanings(config)
    changed = dataclasses.replace(algorithm, **config)
    for key in config:
        before, after = getattr(algorithm, key), getattr(changed, key)
        if before != after and key in STARTING_KEYS:
            raise InvalidHyperparameter(f"{key} cannot change on a resume: it is only where a learned value starts.")
        if key == "held_noise_share" and before is None and after is not None:
            raise InvalidHyperparameter("held_noise_share cannot be turned on in a resume: this run has had none.")
        if key == "adaptive_kl" and (before is None) != (after is None):
            raise InvalidHyperparameter("adaptive_kl cannot be turned on or off in a resume. Use init_from for that.")
        if key == "learning_rate" and before != after and getattr(changed, "adaptive_kl", None) is not None:
            raise InvalidHyperparameter("With adaptive_kl, learning_rate is only a start. Change adaptive_kl instead.")
        if (
            before != after
            and key != "schedule_steps"
            and not any(isinstance(x, float | Schedule) for x in (before, after))
        ):
            raise InvalidHyperparameter(
                f"{key} cannot change on a resume; float hyperparameters and schedule_steps can."
            )
    return changed


def stored_algorithm(header: Header, given: Any, config: Mapping[str, Any]) -> Algorithm:
    """The stored config, on the built-in class of the stored name or on the user's own."""
    if given is None and header.own_algorithm:
        raise CheckpointError(f"This run used your own algorithm ({header.algorithm}). Pass it again as algorithm=.")
    try:
        cls = algorithm_named(header.algorithm) if given is None else algorithm_class(given)
        if cls.name != header.algorithm:
            raise InvalidHyperparameter(f"it was made by {header.algorithm}, not {cls.name}.")
        check_keys(header.config, field_kinds(cls), cls.name)
        own = {key: _own_code(key, header.config[key]["own"], given, cls, config) for key in own_keys(header.config)}
        keys = with_implied(header.config, field_kinds(cls)) | own
        if not header.own_algorithm and (missing := sorted(field_kinds(cls).keys() - keys.keys())):
            raise InvalidHyperparameter(f"its config has no {', '.join(missing)}.")
        rebuilt = dataclasses.replace(given, **keys) if isinstance(given, Algorithm) else cls(**keys)
        for key in (key for key in own if not holds_own_code(rebuilt, key)):
            raise _not_passed(key, header.config[key]["own"])
        return rebuilt
    except RlError as error:
        raise CheckpointError(f"The checkpoint's algorithm cannot be rebuilt: {error}") from error


def _own_code(key: str, stored_name: str, given: Any, cls: type[Algorithm], config: Mapping[str, Any]) -> Any:
    """What `config` gives, whatever its name. Otherwise the algorithm's own, which must have the stored name."""
    if key in config:
        return config[key]
    found = getattr(given if isinstance(given, Algorithm) else cls, key, None)
    # Version 1 named a partial by its type alone.
    if stored_name not in (own_name(found), type(found).__name__):
        raise _not_passed(key, stored_name, f", and {cls.name}'s is now {own_name(found)}" if callable(found) else "")
    return found


def _not_passed(key: str, name: str, instead: str = "") -> InvalidHyperparameter:
    return InvalidHyperparameter(
        f"its {key} was your own ({name}), which a checkpoint does not hold{instead}. "
        f"Pass it again: config={{{key!r}: ...}}."
    )
