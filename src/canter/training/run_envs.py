"""The envs of a run: the one that it trains in, its `eval_env`, and any that is given for one evaluation."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from canter.data.schema import check_fits_an_env
from canter.envs.setup import EnvSetup
from canter.envs.source import EnvSource
from canter.errors import EnvError
from canter.training.checkpoint.file import Header
from canter.training.checkpoint.spec import fitting_source
from canter.training.learner import Learner


class RunEnvs:
    """Makes and closes a run's training and evaluation envs.

    Each has the run's wrappers, and those of its arguments and reset options that are not replaced.

    `training` is None until a loaded run needs it. A run's clones share all of this.
    """

    def __init__(self, record: Header, learner: Learner) -> None:
        self._record, self._spec, self._n_frames = record, learner.spec, learner.algorithm.frame_stack
        self._actor_obs = getattr(learner.algorithm, "actor_obs", None)
        self.setup = EnvSetup.from_stored(record.env_setup)
        self.training: EnvSource | None = None
        self._evaluation: EnvSource | None = None

    def use(self, setup: EnvSetup) -> None:
        self.setup, self._record.env_setup = setup, setup.stored()

    def as_stored(self) -> EnvSource:
        return self._fitting(self._given, self.setup)

    def changed(self, env: Any, given: EnvSetup) -> EnvSource | None:
        """Take in what a loaded run is given. Returns the env to train in, if any of that bears on it."""
        before = self.setup
        self.use(before.updated(given))
        if env is None and not (given.env_kwargs or given.wrappers or given.reset_options):
            return None
        own = dataclasses.replace(self.setup, env_kwargs=given.env_kwargs)
        source = self._fitting(self._given if env is None else env, own, before.env_kwargs)
        if source.arguments or not is_same_env(self._record, source.name, source.variant):
            self.use(dataclasses.replace(self.setup, env_kwargs=source.arguments))
        return source

    def check_evaluation_is_stored(self) -> None:
        """Refuse now what would otherwise fail at the first evaluation."""
        self.setup.require("eval_env", "eval_env_kwargs", "eval_options")

    def name_evaluation_env(self) -> None:
        """It is made now, so that one which does not fit is refused before any training."""
        if source := self.evaluation:
            is_own = (self._record.env_name, self._record.env_variant) == (source.name, source.variant)
            self._record.evaluated_in = None if is_own else env_label(source.name, source.variant)

    @property
    def evaluation(self) -> EnvSource | None:
        """None if evaluations play in the training env. It is kept, so that what is compiled for it is too."""
        if self._evaluation is None and self.setup.evaluates_elsewhere:
            self._evaluation = self._for_evaluation(None, None, None)
        return self._evaluation

    @contextlib.contextmanager
    def to_play_in(
        self, env: Any, kwargs: Mapping[str, Any] | None, options: Mapping[str, Any] | None
    ) -> Iterator[EnvSource | None]:
        """`evaluation`, or one with these changes."""
        if env is None and not kwargs and not options:
            yield self.evaluation
        else:
            with contextlib.closing(self._for_evaluation(env, kwargs, options)) as source:
                yield source

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            for source in filter(None, (self.training, self._evaluation)):
                closing.callback(source.close)

    @property
    def _given(self) -> Any:
        """What the user passed as `env`, or the id that was stored."""
        if self.training:
            return self.training.given
        if not self._record.env_name:
            raise EnvError(
                "This run has a dataset and no env. Give one: env= in Python, or --env on the command line. To "
                "estimate its value from a log: canter eval DIR --dataset FILE."
            )
        if self._record.env_id is None:
            raise EnvError(
                f"This run was trained on your own env ({self._record.env_name}), which a checkpoint does not hold. "
                "Pass it again: env= in Python, or --env FILE.py:NAME on the command line."
            )
        return self._record.env_id

    def _for_evaluation(self, env: Any, kwargs: Any, options: Any) -> EnvSource:
        setup, asked = self.setup, EnvSetup(env_kwargs=kwargs, eval_options=options)
        arguments = asked.env_kwargs
        if env is None:
            setup.require("eval_env")
            env = self._given if setup.eval_env is None else setup.eval_env
            arguments = {**setup.eval_env_kwargs, **arguments}
        options = {
            **(setup.reset_options if setup.eval_env is None else {}),
            **setup.eval_options,
            **asked.eval_options,
        }
        own = dataclasses.replace(setup, env_kwargs=arguments, reset_options=options)
        # No critic runs there, so it may lack privileged entries.
        return self._fitting(env, own, {**setup.env_kwargs, **setup.eval_env_kwargs}, self._actor_obs)

    def _fitting(
        self, env: Any, setup: EnvSetup, inherited: Mapping[str, Any] | None = None, entries: Any = None
    ) -> EnvSource:
        record, making = self._record, {"setup": setup, "n_frames": self._n_frames, "inherited": inherited}
        check_fits_an_env(record.schema)
        source = fitting_source(env, self._spec, record.spaces_from_dataset, record.seed, entries, **making)
        for name in source.doubled:
            if source.variant.count(name) > (record.env_variant or "").count(name):
                source.close()
                raise EnvError(f"This env has {name} already, and the run's wrappers add it. Pass the env without it.")
        return source


def env_label(name: str, variant: str | None) -> str:
    return f"{name} ({variant})" if variant else name


def is_same_env(record: Header, name: str, variant: str | None) -> bool:
    """Whether a run's env has that name and variant. A variant that was not recorded is taken to be the same."""
    return record.env_name == name and (None in (record.env_variant, variant) or record.env_variant == variant)


def differing_envs(old: Header, new: Header) -> tuple[str, str] | None:
    """The labels of two runs' envs, if both have one and they are not the same."""
    if not (old.env_name and new.env_name) or is_same_env(old, new.env_name, new.env_variant):
        return None
    return env_label(old.env_name, old.env_variant), env_label(new.env_name, new.env_variant)
