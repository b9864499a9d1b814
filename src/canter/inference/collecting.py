"""Recording a stored policy, or random play, as a Minari dataset."""

import contextlib
from pathlib import Path
from typing import Any

from canter.data.minari_folder import write_minari
from canter.envs.setup import EnvSetup
from canter.envs.source import EnvSource
from canter.inference.policy import Inference, Policy
from canter.inference.recording import Recorder
from canter.training.checkpoint.file import checkpoint_path
from canter.training.run import Run

_ENVS = 8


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
    """With no `checkpoint`, play is random. Returns the recorder, which has the totals."""
    with contextlib.ExitStack() as stack:
        if checkpoint is None:
            source, policy, name = (
                stack.enter_context(contextlib.closing(EnvSource(env, seed, setup=setup))),
                None,
                "random",
            )
        else:
            run = stack.enter_context(
                contextlib.closing(Run.load(checkpoint_path(checkpoint), env, None, {}, device, setup=setup))
            )
            source, name = run.source, run.learner.algorithm.name
            policy = Policy(Inference(run.learner), deterministic, (seed, 5), copy=False)
        # A user's env may be costly to make, and stacked frames are costly to hold.
        n_envs = min(n_episodes, _ENVS) if source.id and source.frame_stack == 1 else 1
        envs = stack.enter_context(source.for_evaluation(n_envs, None))
        is_as_made = envs.envs and (checkpoint is None or run.learner.algorithm.frame_stack == 1)
        env_spec = getattr(envs.envs[0], "spec", None) if source.id and is_as_made else None
        recorder = Recorder(source.spec, policy, epsilon, seed)
        write_minari(out, recorder.episodes(envs, n_episodes, max_steps), source.spec, env_spec, name, overwrite)
    return recorder
