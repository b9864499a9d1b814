"""Sharing a GPU between JAX and others. JAX reads these variables as it starts, so this module does not import it."""

import os

JAX_ON_CPU = {"JAX_PLATFORMS": "cpu"}
"""For a process that only steps envs. The card stays visible, since an env may need it through PyTorch."""

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_CHOICES = (_PREALLOCATE, "XLA_PYTHON_CLIENT_ALLOCATOR", "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


def grow_on_demand() -> None:
    """Have JAX take memory as it needs it, and not 75% of the card at once, unless the user has chosen."""
    if not any(os.environ.get(name) for name in _CHOICES):
        os.environ[_PREALLOCATE] = "false"
