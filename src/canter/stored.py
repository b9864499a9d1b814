"""Declaring the names that a class's arrays have in a checkpoint."""

from collections.abc import Callable
from typing import TypeVar

Class = TypeVar("Class", bound=type)
STORED_NAMES: dict[type, tuple[str, ...]] = {}


def stored_as(*names: str) -> Callable[[Class], Class]:
    """Names a pytree class's fields in a checkpoint, in their order, so that renaming a field changes no file.

    Static fields are left out. To change one of `names` takes a migration.
    """

    def declare(cls: Class) -> Class:
        STORED_NAMES[cls] = names
        return cls

    return declare
