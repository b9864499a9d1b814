"""Whether a run that names no device trains on the accelerator or on the CPU.

A GPU takes about as long to start a small kernel as a large one, so little work is done sooner on a core. The choice
follows from sizes alone and never from a clock, so that a seed repeats.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from canter.algorithms import Algorithm, Batch, Fitted, Hindsight
from canter.envs.builtin.ports import port_named
from canter.envs.jax_batch import JaxEnvBatch
from canter.envs.jax_env import JaxEnv, key_from, seed_words
from canter.envs.source import EnvSource
from canter.machine import usable_cores
from canter.runs.progress import say
from canter.training.backend import (
    Stacked,
    bytes_in,
    device_for_acting,
    find_device,
    memory_of,
    offers_accelerator,
)
from canter.training.checkpoint.file import Header
from canter.training.jax_internals import Counts, counts_in
from canter.training.rule import LearningRule

# Times are in microseconds. The CPU's were measured on one core, and the kernels counted in programs compiled for an
# H100. The GPU's times are estimates, which no card has checked yet.
_CPU_MULTIPLICATION, _CPU_NUMBER = 15e-6, 0.15e-3  # For each of an update's products, and each number that it computes.
_CPU_ACT = 40e-6  # For each multiplication of the policy's largest product.
_CPU_ENV = 0.5e-3  # For each number that a JAX env computes.
_GPU_SPEEDUP = 50  # Over one core, once it is busy.
_KERNEL, _ROUND_TRIP = 2.5, 200
_KERNELS_OF_DRAW, _KERNELS_OF_ACT, _KERNELS_OF_ITERATION = 20, 20, 50
_OPERATIONS_IN_A_KERNEL = 12
_WIDE_SIMULATOR = 64  # Envs. Tracing its step would take long, only to find that the GPU wins.

RuleOn: TypeAlias = Callable[[Any], LearningRule]
"""Makes the run's rule for a device."""


@dataclass(frozen=True)
class Work:
    """What a run does besides its updates. `env` is what JAX steps, if it does."""

    is_online: bool
    is_compiled: bool
    env: JaxEnv | None = None
    is_simulator: bool = False

    @classmethod
    def of(cls, source: EnvSource | None, loop: str, is_online: bool) -> "Work":
        if source is None:
            return cls(False, False)
        is_compiled = source.jax_env is not None and loop != "host"
        return cls(is_online, is_compiled, source.jax_env if is_compiled else source.real_jax_env, source.is_simulator)


def device_for_new(device: Any, algorithm: Algorithm, rule_on: RuleOn, work: Work) -> Any:
    """The device for a new run: the `device` argument, or if that is None, the one that should be faster."""
    is_wide = work.is_simulator and algorithm.n_envs >= _WIDE_SIMULATOR
    if not _is_open(device) or (is_wide and algorithm.data().learns_online):
        return device
    return _faster(device, algorithm, rule_on, work)


def device_for_loaded(device: Any, algorithm: Algorithm, rule_on: RuleOn, record: Header) -> Any:
    """The device for a loaded run: the kind that it last trained on, or if it had no choice, as for a new run."""
    if not _is_open(device) or record.on_accelerator:
        return device
    if record.on_accelerator is not None:
        return _passed_over(find_device(device), "as it did before")
    is_compiled = record.online and record.loop == "compiled"
    env = port_named(record.env_id or "") if is_compiled else None
    if is_compiled and env is None:  # It is not made until it is needed, and may be a simulator.
        return device
    return _faster(device, algorithm, rule_on, Work(record.online, is_compiled, env))


def estimated_times(rule: LearningRule, algorithm: Algorithm, work: Work, members: int) -> tuple[float, float]:
    """The predicted microseconds of one iteration of all members, on the CPU and on a GPU."""
    updates = rule.data.gradient_steps if work.is_online else 1
    update = _update(rule, algorithm, has_dataset=algorithm.starts_offline or not work.is_online)
    arithmetic = updates * (update.multiplications * _CPU_MULTIPLICATION + update.numbers * _CPU_NUMBER)
    kernels = updates * (_KERNELS_OF_DRAW + update.operations // _OPERATIONS_IN_A_KERNEL)
    round_trips = 0
    if work.is_online:
        n_steps, acting = rule.data.n_steps, rule.largest_in_act * algorithm.n_envs
        is_compiled = work.is_compiled and not rule.store.is_on_host
        kernels += _KERNELS_OF_ITERATION
        round_trips += 0 if is_compiled else 2  # The steps go to the device, and the weights or a report come back.
        if is_compiled or device_for_acting(None, acting, n_steps) is None:  # Otherwise a core acts in either case.
            arithmetic += n_steps * acting * _CPU_ACT
            kernels += n_steps * _KERNELS_OF_ACT
            round_trips += 0 if is_compiled else n_steps
        if work.env:
            step = _env_step(rule, work.env, algorithm.n_envs)
            arithmetic += n_steps * step.numbers * _CPU_ENV
            kernels += n_steps * step.operations // _OPERATIONS_IN_A_KERNEL
            round_trips += 0 if is_compiled else n_steps
    on_gpu = kernels * _KERNEL + round_trips * _ROUND_TRIP + members * arithmetic / _GPU_SPEEDUP
    return arithmetic * -(-members // usable_cores()), on_gpu


def _is_open(device: Any) -> bool:
    return (device is None or isinstance(device, Stacked)) and offers_accelerator(device)


def _faster(device: Any, algorithm: Algorithm, rule_on: RuleOn, work: Work) -> Any:
    accelerator, cpu = find_device(device), find_device("cpu")
    if isinstance(algorithm, Fitted):
        return _passed_over(accelerator, f"since {algorithm.name} is fitted there")
    # A rule refuses what cannot fit, which here is only what fits on neither.
    rule = rule_on(max(cpu, accelerator, key=memory_of))
    members = device.members if device and (work.is_compiled or not work.is_online) else 1
    on_cpu, on_gpu = estimated_times(rule, algorithm, work, members)
    if on_gpu < on_cpu or members * bytes_in(rule.shapes) > memory_of(cpu):
        return device
    return _passed_over(accelerator, "where so little work should be done sooner")


def _update(rule: LearningRule, algorithm: Algorithm, has_dataset: bool) -> Counts:
    """One call of `update`, with all its epochs, networks and imagined steps."""
    data = rule.data
    rows = (data.n_steps, algorithm.n_envs) if data.on_policy else (data.window, data.batch_size)

    def update(agent: Any) -> Any:
        steps = jax.tree.map(lambda x: jnp.zeros(rows + x.shape, x.dtype), rule.step_shapes)
        reals, zero = steps.reward, jnp.float32(0)
        known = Hindsight(reals, reals, reals.astype(jnp.int32), steps.first, jnp.zeros(2, jnp.float32), zero)
        weights = reals[0] if getattr(data, "prioritized", False) else None
        batch = Batch(steps, weights, jnp.int32(1), zero, known if has_dataset else None)
        return algorithm.at(zero).update(agent, batch, key_from(seed_words(0)))

    return counts_in(jax.make_jaxpr(update)(rule.shapes.learning.agent).jaxpr)


def _env_step(rule: LearningRule, env: JaxEnv, n_envs: int) -> Counts:
    envs = JaxEnvBatch(env, n_envs)

    def step(state: Any) -> Any:
        actions = jax.tree.map(lambda x: jnp.zeros((n_envs, *x.shape), x.dtype), rule.step_shapes.action)
        return envs.step(state, rule.spec.decode_action(actions))

    return counts_in(jax.make_jaxpr(step)(jax.eval_shape(lambda: envs.reset(key_from(seed_words(0)))[0])).jaxpr)


def _passed_over(accelerator: Any, reason: str) -> str:
    name, kind = accelerator.platform, accelerator.device_kind
    _say_once(f'This run uses the CPU, {reason}. For the {kind}, pass --device {name}, or device="{name}".')
    return "cpu"


@functools.cache
def _say_once(text: str) -> None:
    """A sweep or a study makes many runs."""
    say(text)
