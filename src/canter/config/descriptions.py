"""What each config key means.

A key is described once: under `Args:` in the docstring of its class or of a base class, or in `SHARED_KEYS` if several
built-in algorithms declare it for themselves. `canter list` and the reference both read the descriptions from here.
"""

import dataclasses
from collections.abc import Collection
from typing import Any, NamedTuple

from canter.config.docstrings import own_docstring


class KeyGroup(NamedTuple):
    """Descriptions of related keys.

    With `only_with`, they apply only to algorithms that have that key, and override those of base classes and of other
    groups.
    """

    title: str
    meanings: dict[str, str]
    only_with: str | None = None


class Described(NamedTuple):
    """A key's description, and its source: the class whose docstring holds it, or the title of its `KeyGroup`."""

    meaning: str
    source: type | str


TOTAL_TIMESTEPS = (
    "The length of the run, which `train()` takes if it is given no argument: env steps over all envs, or updates "
    "when training on a dataset. `null` is the preset's length, or else the algorithm's usual one."
)
"""The description of the one key that belongs to the Trainer, and is no field of an algorithm."""

SHARED_KEYS = (
    KeyGroup(
        "Actor and critic inputs",
        {
            "critic_hidden_sizes": "The widths of the critics' hidden layers. `null` is the same as `hidden_sizes`.",
            "actor_obs": "The entries of a Dict observation that the policy reads. `null` is all of them.",
            "critic_obs": (
                "The entries of a Dict observation that the critics read, which may include privileged ones that the "
                "policy does not. `null` is all of them."
            ),
        },
    ),
    KeyGroup(
        "Rollouts and minibatches",
        {
            "n_steps": (
                "The steps that each env takes in a rollout, so that an update learns from `n_envs * n_steps` samples."
            ),
            "n_epochs": "The number of passes over each rollout.",
            "batch_size": (
                "The number of samples in a minibatch. If it does not divide a rollout, the minibatches shrink to an "
                "equal size."
            ),
            "max_grad_norm": "The global norm to which each gradient is clipped. `null` does not clip.",
        },
    ),
    KeyGroup(
        "Policy gradients",
        {
            "gae_lambda": (
                "The lambda of generalized advantage estimation (GAE). 0 gives the one-step TD error, and 1 the "
                "return less the baseline."
            ),
            "normalize_advantage": "Whether to standardize advantages to a mean of 0 and a standard deviation of 1.",
            "log_std_init": (
                "The log of a Gaussian policy's initial standard deviation, for the action scaled to [-1, 1]. It "
                "takes no schedule."
            ),
            "ortho_init": (
                "Whether weights are initialized orthogonally. If false, they are initialized as PyTorch's are."
            ),
            "ent_coef": (
                "The weight of the entropy bonus in the loss. Raise it if the policy stops exploring too early."
            ),
            "vf_coef": "The weight of the value loss in the total loss.",
        },
    ),
    KeyGroup(
        "Clipped updates",
        {
            "clip_range": "PPO's epsilon: the probability ratio is clipped to 1 ± `clip_range`.",
            "clip_range_vf": (
                "How far a value may move from its old estimate before it is clipped, in normalized units. The loss "
                "takes the larger of the clipped and the unclipped error. `null` does not clip."
            ),
            "advantage_scope": (
                'What advantages are standardized over: the whole `"rollout"`, or each `"minibatch"`, which '
                "underrates a rare large loss."
            ),
            "target_kl": (
                "An update stops at the first minibatch whose KL estimate exceeds 1.5 times this. `null` never stops "
                "early."
            ),
            "adaptive_kl": (
                "If set, the learning rate adapts to hold `approx_kl` near this value, and `learning_rate` is only "
                "where it starts. After each update it changes by a factor of 0.5 to 1.5, within 1e-6 to 0.01. 0.01 "
                "is usual for robots."
            ),
        },
    ),
    KeyGroup(
        "Exploration",
        {
            "held_noise_share": (
                "The fraction of training episodes in which exploration noise is held for about 16 steps, which "
                "helps to reach distant rewards. `null` turns it off."
            ),
            "exploration_initial_eps": "The probability of a random action (epsilon) at the start of training.",
            "exploration_final_eps": "The probability of a random action after epsilon has decayed.",
            "exploration_fraction": "The fraction of `schedule_steps` over which epsilon decays linearly.",
            "noise_type": (
                'The exploration noise that is added to actions: independent `"normal"` noise, or '
                '`"ornstein-uhlenbeck"` noise, which is correlated in time and restarts with each episode.'
            ),
            "noise_std": "The standard deviation of the exploration noise, for the action scaled to [-1, 1].",
            "noise_theta": "The fraction by which Ornstein-Uhlenbeck noise decays in each step.",
        },
    ),
    KeyGroup(
        "Critics and their targets",
        {
            "tau": (
                "The Polyak coefficient: the fraction of the way that a target network moves toward the trained one "
                "in each of its updates."
            ),
            "q_lambda": "The lambda of the Q(lambda) targets. 0 gives one-step Q-learning.",
            "td_lambda": "The lambda of the critic's TD(lambda) targets. 0 gives one-step targets.",
            "dueling": (
                "Whether a Q-network for discrete actions has a dueling head, which learns the state's value apart "
                "from each action's advantage."
            ),
            "policy_delay": "The number of critic updates for each update of the actor.",
            "target_policy_noise": (
                "The standard deviation of the noise on the target action (target policy smoothing), for the action "
                "scaled to [-1, 1]."
            ),
            "target_noise_clip": "The bound to which the noise on the target action is clipped.",
            "batch_norm_momentum": (
                "The fraction of batch normalization's running statistics that each update keeps. PyTorch's "
                "`momentum` is 1 minus this."
            ),
            "max_weight": "The cap on the exponential weight that an action gets from its advantage.",
        },
    ),
    KeyGroup(
        "Entropy temperature",
        {
            "ent_coef": (
                'The temperature (alpha) that weighs entropy against reward, in the env\'s units of reward. `"auto"` '
                "learns it, to hold the entropy at `target_entropy`."
            ),
            "ent_coef_init": (
                "The initial value of a learned temperature, in normalized units of reward. It takes no schedule."
            ),
            "target_entropy": (
                'The entropy that a learned temperature aims for, in nats, of the action scaled to [-1, 1]. `"auto"` '
                "is minus the number of action dimensions."
            ),
        },
        only_with="target_entropy",
    ),
    KeyGroup(
        "Datasets",
        {
            "validation_percent": (
                "The percentage of a dataset's episodes that are held out from training, to validate the policy or "
                "to estimate its value."
            ),
            "target_return": (
                'The return that the policy is conditioned on. A number is the return wanted of an episode. `"auto"` '
                "aims at a high return from each state if `learn_target` is true, and otherwise at that of the "
                "dataset's best episode."
            ),
            "learn_target": (
                'Whether a `target_return` of `"auto"` is learned for each state, so that acting needs no rewards.'
            ),
            "target_quantile": "The quantile of the returns from a state that a learned target aims at.",
        },
    ),
    KeyGroup(
        "Offline critics",
        {
            "gamma": (
                'The discount factor. `"auto"` looks as far ahead as the dataset\'s terminated episodes last: it is '
                "`1 - 1 / their mean length`, held between 0.99 and 0.998."
            ),
            "reward_statistics": (
                'How `normalize_reward` scales. `"dataset"` centers and scales values once, by the dataset\'s '
                'returns. `"running"` scales rewards as online algorithms do, which leaves `ent_coef` and '
                "`action_gap` in normalized units."
            ),
            "actor_learning_rate": (
                "The learning rate of the actor and of any temperature. `null` is the same as `learning_rate`."
            ),
        },
        only_with="reward_statistics",
    ),
    KeyGroup(
        "Conservative critics",
        {
            "adaptive_weight": (
                "Whether, for continuous actions, the penalty's weight grows up to 16-fold as the dataset's actions "
                "become more predictable from the observation. The paper has one fixed weight for each task."
            ),
            "target_action_gap": (
                "If set, a Lagrange multiplier scales the penalty until the metric `action_gap` equals this value, "
                "in the env's units of reward."
            ),
            "n_action_samples": (
                "The number of actions that the penalty samples from each of three sources: the uniform "
                "distribution, the policy at the observation, and the policy at the next observation."
            ),
            "backup_entropy": "Whether the critics' targets include SAC's entropy bonus.",
            "max_target_backup": "Whether the critics' targets take the best of `n_action_samples` next actions.",
        },
        only_with="conservative_weight",
    ),
    KeyGroup(
        "Boosted trees",
        {
            "n_estimators": "The number of boosting rounds.",
            "max_depth": "The maximum depth of a tree.",
            "learning_rate": "The shrinkage that XGBoost applies to each tree.",
            "subsample": "The fraction of the steps that each tree is fitted to.",
            "reg_lambda": "XGBoost's L2 penalty on the values of leaves.",
            "min_child_weight": "The least total weight of the steps in a leaf.",
            "max_bin": "The most histogram bins for each feature.",
            "cloning_percent": (
                "The percentage of the trees that first clone every step equally, which the remaining trees then "
                "correct. That keeps an expert's actions in states whose returns are low whatever is done. 0 is the "
                "paper's fit."
            ),
        },
        only_with="n_estimators",
    ),
)


def described_keys(cls: Any) -> dict[str, Described]:
    """The description of each field of a config dataclass that has one, in the order of the fields."""
    found: dict[str, Described] = {}
    for base in reversed(cls.__mro__):
        # A key that a user's algorithm declares may mean something else than the built-in key of that name.
        if base.__module__.startswith("canter.algorithms.") and dataclasses.is_dataclass(base):
            keys = {field.name for field in dataclasses.fields(base)}
            found = _shared(keys, {None}) | found | _shared(keys, keys)
        found |= {key: Described(text, base) for key, text in own_docstring(base).entries("Args").items()}
    return {field.name: found[field.name] for field in dataclasses.fields(cls) if field.name in found}


def _shared(keys: Collection[str], only_with: Collection[str | None]) -> dict[str, Described]:
    groups = [group for group in SHARED_KEYS if group.only_with in only_with]
    return {key: Described(text, x.title) for x in groups for key, text in x.meanings.items() if key in keys}
