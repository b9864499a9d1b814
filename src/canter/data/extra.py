"""The libraries that the `offline` extra installs."""

import importlib
from typing import Any

from canter.errors import DatasetError


def need(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise DatasetError(f'This format needs {package}: pip install ".[offline]"') from error
