"""Putting the learner on the device where a simulator keeps its tensors."""

from typing import Any

import jax

from canter.errors import InvalidHyperparameter


def same_in_jax(name: str) -> Any:
    """The JAX device for one of PyTorch's names, such as "cuda:1"; or None."""
    platform, _, index = name.partition(":")
    try:
        devices = jax.local_devices(backend=platform)
    except RuntimeError:
        return None
    # JAX may have been shown only some of the cards, which keep their numbers.
    return next((x for x in devices if platform == "cpu" or str(x.local_hardware_id) == index), None)


def device_beside(simulator: str | None, given: Any) -> Any:
    """The run's `device` argument: as `given`, or else the simulator's."""
    if simulator is None or given is not None:
        return given
    if (found := same_in_jax(simulator)) is None:
        raise InvalidHyperparameter(
            f'The simulator is on {simulator}, which JAX cannot use. For an NVIDIA GPU: pip install ".[cuda]". '
            "Or pass device='cpu', to copy every step to the CPU."
        )
    return found
