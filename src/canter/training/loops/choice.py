"""Which loop a run trains in."""

from typing import TYPE_CHECKING

import jax

from canter.algorithms import Fitted
from canter.errors import InvalidHyperparameter
from canter.training.loops.compiled import CompiledLoop
from canter.training.loops.host import HostLoop
from canter.training.loops.loop import Loop
from canter.training.loops.offline import FitLoop, OfflineLoop
from canter.training.loops.on_device import DeviceLoop
from canter.training.ray.loop import RayLoop
from canter.training.replay.choice import needed_goals

if TYPE_CHECKING:
    from canter.training.run import Run


def choose_loop(run: "Run", env_workers: int | None) -> Loop:
    learner, record = run.learner, run.record
    if learner.rule.hindsight_goals:
        learner.rule.relabel_with(needed_goals(run.source))
    if not record.online:
        is_fitted = isinstance(learner.algorithm, Fitted)
        return FitLoop(learner, record.seed) if is_fitted else OfflineLoop(learner, run.episodes, record.seed)
    source = run.source
    if source.fixed_n_envs not in (None, learner.algorithm.n_envs):
        advice = "Make it with that many." if source.simulator else "Pass an id, or a function that makes one env."
        raise InvalidHyperparameter(
            f"This run trains on n_envs={learner.algorithm.n_envs}, but the env object holds "
            f"{source.fixed_n_envs}. {advice}"
        )
    run.saver.open_replay()
    if record.loop == "compiled" and source.jax_env:
        return CompiledLoop(learner, source.jax_env, run.episodes, record.seed, run.saved_envs())
    if source.simulator and not record.n_workers:
        from canter.training.loops.simulated import SimulatorLoop  # It imports PyTorch.

        if env_workers:
            raise InvalidHyperparameter(f"{source.name} is a simulator, and steps all its envs here: no env_workers.")
        return SimulatorLoop(learner, source, run.episodes, record.seed, run.saved_envs())
    if record.n_workers:
        return RayLoop(learner, source, run.episodes, record.seed, record.n_workers, run.ray_address)
    return HostLoop(learner, source, run.episodes, record.seed, env_workers)


def stackable_loop(run: "Run") -> DeviceLoop | None:
    """The run's loop, if all of its training is one program on one device."""
    if not isinstance(run.learner.device, jax.Device) or (run.record.online and run.record.loop != "compiled"):
        return None
    return loop if isinstance(loop := choose_loop(run, None), DeviceLoop) else None
