"""Configs as people write them: YAML, TOML or JSON files, and KEY=VALUE on the command line."""

import json
import reprlib
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from canter.config.paths import user_path
from canter.errors import InvalidHyperparameter

MAX_CONFIG_BYTES = 64 * 1024
_MAX_YAML_DEPTH, _MAX_TOML_DOTS = 8, 200
# For a document with its aliases written out. A merge counts as a level, so this depth is the more generous.
_MAX_EXPANDED_SIZE, _MAX_EXPANDED_DEPTH = 4 * MAX_CONFIG_BYTES, 64


def read_config(path: Path) -> dict[str, Any]:
    parsers: dict[str, Any] = {".yaml": _parse_yaml, ".yml": _parse_yaml, ".toml": _parse_toml, ".json": _parse_json}
    if path.suffix.lower() not in parsers:
        raise InvalidHyperparameter(f"The config file {path} must end in one of {', '.join(parsers)}.")
    try:
        with user_path(path).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CONFIG_BYTES + 1)
        if len(text) > MAX_CONFIG_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_CONFIG_BYTES:,} bytes")
        config = parsers[path.suffix.lower()](text)
    except UnicodeError as error:
        raise InvalidHyperparameter(f"Cannot read the config file {path}: save it as UTF-8 ({error}).") from error
    except (RecursionError, MaxDepthExceededError):
        raise InvalidHyperparameter(f"Cannot read the config file {path}: it is nested too deeply.") from None
    except (OSError, ValueError, YAMLError) as error:
        raise InvalidHyperparameter(f"Cannot read the config file {path}: {error}") from error
    if not isinstance(config, dict) or not config:
        found = f"a {type(config).__name__}" if config else "nothing"
        raise InvalidHyperparameter(f"The config file {path} must map keys to values, but holds {found}.")
    return config


def parse_assignments(assignments: list[str]) -> dict[str, Any]:
    """Each value is read as YAML, so that `3e-4`, `true` and `[64, 64]` mean what they do in a file."""
    config = {}
    for assignment in assignments:
        key, _, text = (part.strip() for part in assignment.partition("="))
        if not key or not text:
            raise InvalidHyperparameter(f"--set needs KEY=VALUE, got {assignment!r}.")
        try:
            config[key] = None if text == "None" else _parse_yaml(text)
        except (RecursionError, MaxDepthExceededError):
            raise InvalidHyperparameter(f"Cannot read the value of {key}: it is nested too deeply.") from None
        except (ValueError, YAMLError) as error:
            raise InvalidHyperparameter(f"Cannot read the value of {key}, {reprlib.repr(text)}: {error}") from error
    return config


class _BoundedConstructor(SafeConstructor):
    """Measures a document before it builds it, since a few lines of aliases or merge keys can stand for gigabytes."""

    def construct_document(self, node: Node) -> Any:
        size, level = 0, [node]
        for _ in range(_MAX_EXPANDED_DEPTH):
            size += sum(len(each.value) for each in level)  # A scalar's characters, or a collection's entries.
            if size > _MAX_EXPANDED_SIZE:
                raise ValueError(f"its aliases and merge keys expand to more than {_MAX_EXPANDED_SIZE:,} characters")
            if not (level := [child for each in level for child in _children(each)]):
                return super().construct_document(node)
        raise RecursionError


# A date is text, as it is in JSON, so that it can be stored and an env gets what was typed.
_BoundedConstructor.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def _children(node: Node) -> list[Node]:
    if isinstance(node, MappingNode):
        return [child for pair in node.value for child in pair]
    return [] if isinstance(node, ScalarNode) else node.value


def _parse_yaml(text: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _BoundedConstructor
    yaml.max_depth = _MAX_YAML_DEPTH
    try:
        return yaml.load(text)
    except (AssertionError, LookupError, TypeError) as error:  # For a nested list as a key, or a value unlike its tag.
        raise ValueError(f"it holds a key or a tagged value that YAML cannot build ({error})") from error


def _parse_toml(text: str) -> Any:
    # tomllib's time and memory grow with the square of a dotted key's length.
    if any(line.count(".") > _MAX_TOML_DOTS for line in text.split("\n")):
        raise RecursionError
    return tomllib.loads(text)


def _parse_json(text: str) -> Any:
    def refuse_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if repeated := [key for key, times in Counter(key for key, _ in pairs).items() if times > 1]:
            raise ValueError(f"the key {repeated[0]!r} is given twice")
        return dict(pairs)

    return json.loads(text, object_pairs_hook=refuse_repeats)
