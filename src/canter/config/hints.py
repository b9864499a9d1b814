"""Error hints for a config key that is unknown, or whose value was meant for another library."""

import difflib
from collections.abc import Collection, Mapping
from typing import Any

from canter.config.schedule import Schedule
from canter.errors import InvalidHyperparameter

# Names that are merely alike, such as learning_starts and learning_rate, fall short of this.
_ALIKE_AS_A_TYPO = 0.88

# Each key, and what others call it. The value carries over as it is.
_ELSEWHERE = {
    "total_timesteps": ("n_timesteps", "num_timesteps", "timesteps", "total_steps", "steps"),
    "n_envs": ("num_envs",),
    "learning_rate": ("lr",),
    "hidden_sizes": ("net_arch",),
    "actor_obs": ("policy_obs_key",),
    "critic_obs": ("value_obs_key",),
    "normalize_obs": ("norm_obs",),
    "normalize_reward": ("norm_reward",),
    "normalize_advantage": ("norm_adv",),
    "n_epochs": ("update_epochs", "num_epochs"),
    "clip_range": ("clip_coef", "clip_eps"),
    "train_freq": ("train_frequency",),
    "target_update_interval": ("target_network_frequency", "target_update_freq"),
    "exploration_initial_eps": ("start_e",),
    "exploration_final_eps": ("end_e",),
    "noise_std": ("exploration_noise",),
    "target_policy_noise": ("policy_noise", "target_noise"),
    "target_noise_clip": ("noise_clip",),
    "policy_delay": ("policy_frequency",),
}
# For a name that takes more than renaming: a key that shows the advice to apply, and the advice.
_ADVICE = {
    "num_steps": ("gae_lambda", "Each env's steps in a rollout are n_steps."),
    "num_minibatches": ("clip_range", "Set batch_size to n_envs * n_steps / num_minibatches."),
    "n_critic_updates": ("cg_damping", "The critic's passes over a rollout are n_epochs."),
    "clip_vloss": ("clip_range_vf", "To clip the value's change, set clip_range_vf to the bound, such as 0.2."),
    "anneal_lr": ("schedule_steps", "Give learning_rate a schedule, such as {start: 3e-4, end: 0}."),
    "normalize": ("normalize_obs", "Set normalize_obs, normalize_reward or both."),
    "policy_kwargs": ("hidden_sizes", "A network's layers are hidden_sizes and activation."),
    "action_noise": ("noise_std", "Set noise_type and noise_std."),
    "autotune": ("target_entropy", "The temperature is learned if ent_coef is 'auto', as it is by default."),
}


def key_hint(key: object, known: Collection[str]) -> str:
    """A hint for an unknown key that is a typo or another library's name. Any other key gets "", and no guess."""
    typed = str(key).lower().replace("-", "_")
    if typed in ("actor_obs", "critic_obs") and typed not in known:
        if "actor_obs" in known:
            return "It has no critic apart from what it acts with, all of which reads actor_obs."
        if "shared_reward" in known or "mixer" in known:
            return "Each agent acts on its own observation. Put what only training may read in the env's state()."
    if typed in _ADVICE and typed not in known:
        needed, advice = _ADVICE[typed]
        return advice if needed in known else ""
    if renamed := [own for own, names in _ELSEWHERE.items() if typed in names and typed not in known]:
        meant = [own for own in renamed if own in known]
    else:
        meant = difflib.get_close_matches(typed, known, n=1, cutoff=_ALIKE_AS_A_TYPO)
        # One with a further word, such as vf_learning_rate, is a key that is missing here, and no typo.
        meant = [own for own in meant if not set(own.split("_")) < set(typed.split("_"))]
        meant += [own for own in known if sorted(own) == sorted(typed)]
    return f"Did you mean {meant[0]!r}?" if meant else ""


def refuse_other_meanings(keys: Mapping[str, Any]) -> None:
    """Refuse a value that makes sense only as Stable-Baselines3 reads its key. It is not for stored configs."""
    momentum, bound = keys.get("batch_norm_momentum"), keys.get("clip_reward")
    momentum = max(momentum.start, momentum.end) if isinstance(momentum, Schedule) else momentum
    if isinstance(momentum, int | float) and 0 <= momentum < 0.5:
        raise InvalidHyperparameter(
            f"batch_norm_momentum is {momentum:g}, but here it is the share of the running statistics that is kept. "
            f"In sb3-contrib and PyTorch it is the share that is replaced. For that meaning, give {1 - momentum:g}."
        )
    if isinstance(bound, int | float) and bound > 1:
        raise InvalidHyperparameter(
            f"clip_reward is {bound:g}, but here it is true or false, and clips the env's own rewards to ±1. It is not "
            "VecNormalize's bound on scaled rewards: for those, leave it out and set normalize_reward."
        )
