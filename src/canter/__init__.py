"""Canter: fast, trustworthy reinforcement learning.

The public names are listed in `__init__.pyi`. Each loads on first use, so that importing Canter starts neither JAX,
PyTorch nor Numba.
"""

import lazy_loader

from canter.gpu_memory import grow_on_demand as _grow_on_demand

_grow_on_demand()

__version__ = "0.2.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
# `from canter import *` must not bind modules, least of all one called `trainer`.
__all__ = sorted(set(__all__) - {"algorithms", "envs", "llm", "networks", "ptx_kernels", "trainer"})
