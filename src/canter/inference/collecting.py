"""Recording a stored policy, or random play, as a Minari dataset."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from canter.data.minari_folder import write_minari
from canter.envs.setup import EnvSetup
from canter.envs.source import EnvSource
from canter.errors import InvalidHyperparameter
from canter.inference.policy import Inference, Policy
from canter.inference.recording import Recorder
from canter.steps import MASK, UNMASKED, Tree
from canter.training.backend import stepping_on
from canter.training.checkpoint.file import checkpoint_path
from canter.training.loading import load_run

_ENVS = 8


class _Stacking:
    """A policy with `frame_stack`, in envs that give single frames."""

    def __init__(self, policy: Policy, mask_in_info: bool) -> None:
        self.reset, self._act, self._mask_in_info = policy.reset, policy.act, mask_in_info

    def act_on_whole(self, obs: Tree, reward: Any) -> Tree:
        return self._act(obs[UNMASKED], reward, action_mask=obs[MASK]) if self._mask_in_info else self._act(obs, reward)


def collect(
    checkpoint: str | Path | None,
    env: Any,
    out: Path,
    n_episodes: int,
    seed: int,
    *,
    deterministic: bool = True,
    epsilon: float = 0.0,
    max_steps: int = 100_000,
    overwrite: bool = False,
    device: Any = None,
    setup: EnvSetup | None = None,
) -> Recorder:
    """Record episodes as a dataset.

    With no `checkpoint`, play is random. Returns the recorder, which has the totals.
    """
    setup = setup or EnvSetup()
    policy: Any
    with contextlib.ExitStack() as stack:
        if checkpoint is None:
            source, policy, name = (
                stack.enter_context(contextlib.closing(EnvSource(env, seed, setup=setup))),
                None,
                "random",
            )
        else:
            run = stack.enter_context(
                contextlib.closing(load_run(checkpoint_path(checkpoint), env, device=device, setup=setup))
            )
            source, name, setup = run.source, run.learner.algorithm.name, run.envs.setup
            stack.enter_context(stepping_on(run.learner.device, source))
            policy = Policy(inference := Inference(run.learner), deterministic, (seed, 5), copy=False)
            if inference.lineup and inference.lineup.sides:
                raise InvalidHyperparameter("A dataset has one reward for each step, and this run has teams.")
            if run.learner.algorithm.frame_stack > 1:  # The dataset is to fit the env itself.
                source = stack.enter_context(
                    contextlib.closing(
                        EnvSource(source.given, seed, setup=dataclasses.replace(setup, env_kwargs=source.arguments))
                    )
                )
                policy = _Stacking(policy, source.spec.mask_in_info)
        # A user's env may be costly to make, and stacked frames are costly to hold.
        n_envs = min(n_episodes, _ENVS) if source.id and source.frame_stack == 1 else 1
        envs = stack.enter_context(source.for_evaluation(n_envs, None))
        is_storable = not EnvSetup.from_stored(setup.stored()).missing()  # An env's spec has its arguments.
        env_spec = getattr(envs.envs[0], "spec", None) if source.id and envs.envs and is_storable else None
        recorder = Recorder(source.spec, policy, epsilon, seed, samples=not deterministic)
        write_minari(out, recorder.episodes(envs, n_episodes, max_steps), source.spec, env_spec, name, overwrite)
    return recorder
