"""Resolves an env's name (a Gymnasium id, `library/Name` or `file.py:Name`) to a function that makes the env."""

import dataclasses
import functools
import importlib.util
import pkgutil
import re
import sys
from pathlib import Path
from typing import Any

import gymnasium
from gymnasium.envs.registration import load_env_creator

from canter.config.paths import user_path
from canter.config.python_files import names_in
from canter.envs.atari import OLDER_ID, RawId, is_atari, make_atari
from canter.envs.builtin.simple_spread import SPREAD_ID
from canter.envs.vec_env import describe_error
from canter.errors import EnvError, unknown_name

# The modules that these namespaces need, and what installs them. The list is fixed, so a stored id cannot choose what
# is imported.
_NAMESPACES = {
    "ALE": (["ale_py", "cv2"], ".[atari]"),
    "dm_control": (["shimmy", "dm_control"], ".[dm-control]"),
    "gymnax": (["gymnax"], ".[gymnax]"),
    "jumanji": (["jumanji"], ".[jumanji]"),
    "mpe2": (["mpe2"], ".[multi-agent]"),
    "pettingzoo": (["pettingzoo", "pygame"], ".[multi-agent]"),
    "pgx": (["pgx"], ".[pgx]"),
    "playground": (["mujoco_playground"], ".[playground]"),
}


def names_code(name: str) -> bool:
    """Whether making the env would run a module that the name chooses. Such a name is never taken from a file."""
    return ":" in name


def is_maker(env: Any) -> bool:
    return isinstance(env, type) or (callable(env) and not hasattr(env, "step"))


def is_packaged(env_id: str) -> bool:
    """Whether the id is Gymnasium's, ALE's, PettingZoo's or Shimmy's, and so works in a fresh process too."""
    if env_id.startswith(("mpe2/", "pettingzoo/")):
        return True
    return str(gymnasium.spec(env_id).entry_point).partition(".")[0] in ("gymnasium", "ale_py", "shimmy")


def env_named(name: str) -> Any:
    """A function that makes the env; or the env itself, if that is what a file holds under the name."""
    file, _, attribute = name.rpartition(":")
    if file.endswith(".py"):
        return _from_file(user_path(file), attribute)
    if name.endswith(".py"):
        raise EnvError(f"Say what to take from the file, as in {name}:MyEnv.")
    if file and not all(map(str.isidentifier, file.split("."))):
        raise EnvError(f"{file} is no installed module. For a file, write {file}.py:{attribute}.")
    namespace, _, rest = attribute.partition("/")
    _import_namespace(namespace, name)
    if namespace == "gymnax" and not file:
        return _gymnax_named(rest)
    if namespace == "playground" and not file:
        from canter.envs.adapters.playground_env import playground_named  # It imports JAX, which a worker can skip.

        return playground_named(rest)
    if namespace == "jumanji" and not file:
        from canter.envs.adapters.jumanji_env import jumanji_named

        return jumanji_named(rest)
    if namespace == "pgx" and not file:
        from canter.envs.adapters.pgx_game import pgx_named

        return pgx_named(rest)
    if namespace == "pettingzoo" and not file:
        return _classic_named(rest)
    if namespace == "mpe2" and not file:
        return _mpe_named(rest)
    if not file and attribute not in gymnasium.registry:
        _import_for_older_atari_id(attribute)
    try:
        if file:
            importlib.import_module(file)
        spec = gymnasium.spec(attribute)
    except ImportError as error:
        hint = f" For the file here, write {file}.py:NAME." if Path(f"{file}.py").is_file() else ""
        raise EnvError(f"The env {name!r} needs the package {file}: {error}.{hint}") from error
    except gymnasium.error.Error as error:
        versions = [
            known
            for known in (*gymnasium.registry, SPREAD_ID)
            if known.lower().removeprefix("mpe2/").startswith(attribute.lower())
        ]
        hint = f" Did you mean {versions[-1]!r}?" if versions else ""
        own = f" For a class of your own, name its file too: FILE.py:{name}." if name.isidentifier() else ""
        raise EnvError(f"Unknown env {name!r}.{hint or f' {error}{own}'}") from error
    if is_atari(spec.id) and spec.entry_point == "ale_py.env:AtariEnv" and not isinstance(name, RawId):
        _import_namespace("ALE", name)
        return functools.partial(make_atari, spec)
    if str(spec.entry_point).startswith("__main__:"):  # A worker has another __main__, so it must be sent the class.
        creator: Any = load_env_creator(str(spec.entry_point))
        spec = dataclasses.replace(spec, entry_point=creator)
    return functools.partial(gymnasium.make, spec)


def maker_named(name: str) -> Any:
    """The user's own class or function that `file.py:Name` stands for; None for another kind of name."""
    file, _, attribute = name.rpartition(":")
    return look_up(user_path(file), attribute) if file.endswith(".py") else None


def _import_for_older_atari_id(name: str) -> None:
    """Import ALE if the name looks like an old Atari id such as `Pong-v4`, which has no namespace."""
    older = OLDER_ID.fullmatch(name)
    if not older or not (older[2] or importlib.util.find_spec("ale_py")):
        return
    _import_namespace("ALE", name, ["ale_py"])
    if is_atari(name) and name not in gymnasium.registry:
        raise EnvError(
            f"ale-py no longer has {name!r}. Use '{older[1]}NoFrameskip-{name[-2:]}' or 'ALE/{older[1]}-v5'."
        )


def _import_namespace(namespace: str, name: str, only: list[str] | None = None) -> None:
    modules, requirement = _NAMESPACES.get(namespace, ([], ""))
    for module in only or modules:
        try:
            importlib.import_module(module)
        except ImportError as error:
            cause = str(error).strip().partition("\n")[0]
            raise EnvError(f'The env {name!r} needs {module} ({cause}): pip install "{requirement}"') from error


def _gymnax_named(name: str) -> Any:
    import gymnax

    if name not in gymnax.registered_envs:
        raise EnvError(str(unknown_name("gymnax env", name, gymnax.registered_envs)))
    return functools.partial(_make_gymnax, name)


def _make_gymnax(name: str, /, **arguments: Any) -> Any:
    """Make a gymnax env and its params. Each argument sets a param, or else goes to the env's class."""
    import gymnax

    names = {field.name for field in dataclasses.fields(gymnax.make(name)[1])} if arguments else set()
    env, params = gymnax.make(name, **{key: value for key, value in arguments.items() if key not in names})
    return env, params.replace(**{key: value for key, value in arguments.items() if key in names})


def _mpe_named(name: str) -> Any:
    modules = pkgutil.iter_modules(sys.modules["mpe2"].__path__)
    known = [module.name for module in modules if re.fullmatch(r"\w+_v\d+", module.name)]
    if name not in known:
        raise EnvError(str(unknown_name("mpe2 env", name, known)))
    return importlib.import_module(f"mpe2.{name}").parallel_env


def _classic_named(name: str) -> Any:
    modules = pkgutil.iter_modules(importlib.import_module("pettingzoo.classic").__path__)
    known = [module.name for module in modules if re.fullmatch(r"\w+_v\d+", module.name)]
    if name not in known:
        raise EnvError(str(unknown_name("PettingZoo game", name, known)))
    try:
        return importlib.import_module(f"pettingzoo.classic.{name}").env
    except ImportError as error:
        raise EnvError(f'The game {name} needs more ({error}): pip install "pettingzoo[classic]"') from error


def _from_file(path: Path, attribute: str) -> Any:
    found = look_up(path, attribute)
    return functools.partial(_make_from_file, path.resolve(), attribute) if is_maker(found) else found


def _make_from_file(path: Path, attribute: str, /, **arguments: Any) -> Any:
    """Make an env from a file's path and a name in it, both of which can be sent to a worker process."""
    return look_up(path, attribute)(**arguments)


def look_up(path: Path, attribute: str) -> Any:
    if not path.is_file():
        raise EnvError(f"The env file {path} does not exist.")
    try:
        names = names_in(path)
    except Exception as error:
        raise EnvError(f"The env file {path.name} failed to run: {describe_error(error)}") from error
    if attribute not in names:
        defined = [name for name, value in names.items() if callable(value) and not name.startswith("_")]
        raise EnvError(str(unknown_name(f"name in {path.name}:", attribute, defined)))
    return names[attribute]


def trusted_id(stored: str | None) -> str | None:
    """An env id that was read from a file, unless making it would run code that the file names."""
    return None if names_code(stored or "") else stored
