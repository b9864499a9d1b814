"""Generates the reference pages from the code: `python -m docs.generate`, which `make docs` runs.

A module of this package contributes pages by defining `pages()`, which returns the whole text of each by its path
under `docs/`.
"""

import importlib
import pkgutil
from pathlib import Path
from types import ModuleType

DOCS = Path(__file__).parent.parent


def generators() -> dict[str, ModuleType]:
    """The modules of this package that define `pages()`, by name."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    modules = {name: importlib.import_module(f"{__name__}.{name}") for name in names}
    return {name: module for name, module in modules.items() if hasattr(module, "pages")}
