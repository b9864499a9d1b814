"""Envs: `VecEnv` for your own loop, and `JaxEnv` for envs that train compiled. Names load on first use."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
