"""The envs that a run is evaluated in: its own, its `eval_env`, or one that is given for the occasion."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from canter.envs.setup import EnvSetup
from canter.envs.source import EnvSource

if TYPE_CHECKING:
    from canter.training.run import Run


class EvaluationEnvs:
    """Each has the run's wrappers, and those of its arguments and reset options that are not replaced.

    The usual one is kept, so that what is compiled for it is too. A run's clones share it.
    """

    def __init__(self, run: "Run") -> None:
        self._run = run
        self._usual: EnvSource | None = None

    def check_stored(self) -> None:
        """Refuse now what would otherwise fail at the first evaluation."""
        self._run.setup.require("eval_env", "eval_env_kwargs", "eval_options")

    @property
    def usual(self) -> EnvSource:
        if not self._run.setup.evaluates_elsewhere:
            return self._run.source
        self._usual = self._usual or self._made(None, {}, None)
        return self._usual

    @contextlib.contextmanager
    def source(
        self, env: Any, kwargs: Mapping[str, Any] | None, options: Mapping[str, Any] | None
    ) -> Iterator[EnvSource]:
        if env is None and not kwargs and options is None:
            yield self.usual
        else:
            with contextlib.closing(self._made(env, kwargs, options)) as source:
                yield source

    def close(self) -> None:
        if self._usual:
            self._usual.close()

    def _made(self, env: Any, kwargs: Mapping[str, Any] | None, options: Mapping[str, Any] | None) -> EnvSource:
        setup, asked = self._run.setup, EnvSetup(env_kwargs=kwargs, eval_options=options)  # type: ignore[arg-type]
        inherited = {**setup.env_kwargs, **setup.eval_env_kwargs}
        if env is None:
            setup.require("eval_env")
            env = self._run.given_env if setup.eval_env is None else setup.eval_env
            asked = dataclasses.replace(asked, env_kwargs={**setup.eval_env_kwargs, **asked.env_kwargs})
        own = dataclasses.replace(
            setup,
            env_kwargs=asked.env_kwargs,
            reset_options={**setup.reset_options, **(setup.eval_options if options is None else asked.eval_options)},
        )
        return self._run.source_for(env, own, inherited)
