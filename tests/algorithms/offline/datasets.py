"""Small datasets whose lessons are known."""

import numpy as np
from gymnasium import spaces

from canter import Dataset, Trainer
from canter.envs.jax_batch import HostedJaxEnvs
from tests.algorithms.profiles import CRITICS, OFFLINE, PROFILES
from tests.probe_envs import AWKWARD_ACTIONS, HIGH, LOW, AnySpaces, Values

CONFIGS = {name: PROFILES[name].offline for name in OFFLINE}
SEEN = {"cue": spaces.Box(90, 110, (1,), np.float64), "parts": spaces.Dict(kind=spaces.Discrete(3, start=2))}
# Arrays can be nested only in dicts.
SLOTS, LAMPS = AWKWARD_ACTIONS["composite"]["tools"]
ACTIONS = AWKWARD_ACTIONS | {"composite": spaces.Dict(move=AWKWARD_ACTIONS["continuous"], slots=SLOTS, lamps=LAMPS)}
BEST = {"discrete": np.array([5, 7]), "continuous": LOW + np.array([[0.25], [0.75]]) * (HIGH - LOW)}


def trained(name, dataset, updates=1000, **config):
    trainer = Trainer(name, config=CONFIGS.get(name, CRITICS) | config, dataset=dataset)
    trainer.train(updates)
    return trainer


def bandit(actions, rewards):
    """Episodes of one step, all from the observation [0]."""
    return Dataset.from_arrays(np.zeros((len(actions), 1)), actions, rewards, np.ones(len(actions), bool))


def episodes(observations, actions, rewards):
    """From arrays `[episode, time, ...]`. Each episode terminates."""
    ends = np.broadcast_to(np.arange(np.shape(rewards)[1]) == np.shape(rewards)[1] - 1, np.shape(rewards))
    return Dataset.from_arrays(*(np.concatenate(x) for x in (observations, actions, rewards, ends)))


def cue_env(kind):
    mask = {"action_mask": spaces.MultiBinary(3)} if kind == "discrete" else {}
    return AnySpaces(spaces.Dict(SEEN | mask), ACTIONS[kind])


def cue_observations(kind, cues):
    mask = {"action_mask": np.ones((len(cues), 3), np.int8)} if kind == "discrete" else {}
    return {"parts": {"kind": np.full(len(cues), 3)}, "cue": 100 + 2.0 * cues[:, None], **mask}


def cue_dataset(kind, is_expert):
    """One step. The best action is one of two, as the cue says. Unless it is expert, half of the play is random."""
    rng, n = np.random.default_rng(0), 2000
    cues, at_random = rng.integers(2, size=n), rng.random(n) < (0 if is_expert else 0.5)
    if kind == "discrete":
        actions = np.where(at_random, rng.integers(5, 8, n), BEST[kind][cues])
        rewards = 1.0 * (actions == BEST[kind][cues])
    else:
        best = BEST["continuous"][cues]
        actions = np.where(at_random[:, None], rng.uniform(LOW, HIGH, (n, 3)), best)
        rewards = 1 - 4 * np.abs((actions - best) / (HIGH - LOW)).sum(axis=1)
    if kind == "composite":
        slots, lamps = np.tile(cues[:, None, None], (2, 2)), np.tile(1 - cues[:, None, None], (2, 3))
        actions = {"move": actions, "slots": slots, "lamps": lamps}
    return Dataset.from_arrays(cue_observations(kind, cues), actions, rewards, np.ones(n, bool))


def values_dataset(has_finals):
    """Random play in `Values`, with or without the observations that end its episodes."""
    envs, rng = HostedJaxEnvs(Values("continuous"), 1), np.random.default_rng(0)
    obs, rows = envs.reset_all(0), []
    while len(rows) < 1000 or not any(rows[-1][3:5]):
        step = envs.step(action := rng.uniform(-1, 1, (1, 1)).astype(np.float32))
        rows.append((obs, action, step.rewards, step.terminated, step.truncated, step.final_obs))
        obs = step.obs
    return Dataset.from_arrays(*[np.concatenate(part) for part in zip(*rows, strict=True)][: 5 + has_finals])
