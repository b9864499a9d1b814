"""Importing this hides every installed package but pytest, Canter's dependencies and theirs. Canter is hidden too."""

import sys
import tomllib
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from packaging.requirements import Requirement


def _with_theirs(requirements):
    found = set()
    for needed in map(Requirement, requirements):
        if not needed.marker or needed.marker.evaluate({"extra": ""}):
            package = metadata.distribution(needed.name)
            found |= {package.name} | _with_theirs(package.requires or ())
    return found


_project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
_core = _with_theirs([*_project["dependencies"], "pytest"])
_hidden = {module for module, owners in metadata.packages_distributions().items() if not _core & set(owners)}
_hidden -= {"canter", "tests", "benchmarks", *sys.stdlib_module_names}


class _Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in _hidden else super().find_spec(name, path, target)


sys.path[:] = [folder for folder in sys.path if not Path(folder, "canter").is_dir()]
sys.meta_path[sys.meta_path.index(PathFinder)] = _Finder
