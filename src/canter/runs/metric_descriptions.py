"""What each logged metric means.

A metric is described once: under `Metrics:` in the docstring of the algorithm or language config that logs it, or here
if the run itself or several algorithms log it. In a name, a word in capitals stands for a part that varies.
"""

from typing import Any, NamedTuple

from canter.config.docstrings import inherited_entries


class MetricGroup(NamedTuple):
    """Descriptions of related metrics, with a sentence on which runs log them."""

    title: str
    logged_by: str
    meanings: dict[str, str]


class SharedMetric(NamedTuple):
    """A metric that several algorithms log. `algorithms` has their names, separated by spaces."""

    algorithms: str
    meaning: str


RUN_METRICS = (
    MetricGroup(
        "Every run",
        "The `Trainer` logs these for every algorithm.",
        {
            "step": (
                "The env steps since the run began, over all envs. When training on a dataset, a step is an update."
            ),
            "episodes": "The number of training episodes that have finished since the run began.",
            "mean_reward": (
                "The mean undiscounted return of the last 100 training episodes, in the env's units. It includes "
                "exploration, so an evaluation often scores higher. It is NaN until an episode has finished, and "
                "when a run's agents are opposed. In a turn-based game it is the first seat's return, which shows no "
                "progress. After training on a dataset, it is the mean of 10 evaluation episodes, if the run has an "
                "env."
            ),
            "mean_length": "The mean length of the same episodes, in steps.",
            "seconds": (
                "The wall time of all the run's `train` calls, including compilation, callbacks and saves. Runs that "
                "a sweep trains together each count the whole time."
            ),
            "steps_per_second": (
                "The speed of the current `train` call. It leaves out callbacks and saves, and after the first row "
                "also compilation."
            ),
            "best_step": (
                "The step of the policy in `best.safetensors`. It is logged where a run chooses that policy without "
                "an `EvalCallback`: by its rating in a game, or by its estimated value on a dataset."
            ),
            "stopped_early": (
                "1 in the last row of a sweep's member that a callback stopped. A resumed sweep takes that member as "
                "finished."
            ),
        },
    ),
    MetricGroup(
        "The env's own numbers",
        "These come from the env's `info`, as means over the last 100 training episodes.",
        {
            "success_rate": "The fraction of episodes whose last `info` had a true `is_success`.",
            "info/KEY": (
                "The value of `info[KEY]` in an episode's last step, for each of the Trainer's `info_keys`. An "
                "episode without the key is left out of the mean, unless all the values are 0 or 1: then it counts "
                "as 0."
            ),
            "log/KEY": (
                'Each number in the `extras["log"]` of Isaac Lab or mjlab. This mean is over the episodes that ended '
                "since the last row."
            ),
        },
    ),
    MetricGroup(
        "Teams",
        "Multi-agent runs add these.",
        {
            "agent_return/NAME": "The mean return of the agent `NAME` over the last 100 training episodes.",
            "team_return/NAME": "The mean return of the team `NAME` over the same episodes, if the config has `teams`.",
            "TEAM/METRIC": (
                "One team's value of one of the algorithm's metrics, such as `hunters/value_loss`, if several teams "
                "learn. At most 32 are logged in all, losses first."
            ),
        },
    ),
    MetricGroup(
        "Evaluation",
        "An `EvalCallback` logs these from episodes that it plays with the deterministic policy.",
        {
            "eval_mean_reward": (
                "The mean undiscounted return, in the env's units. In a turn-based game it is the policy's return "
                "against random play."
            ),
            "eval_mean_length": "The mean length of the episodes, in steps.",
            "eval_success_rate": "As `success_rate`, for the evaluation's episodes.",
            "eval_info/KEY": "As `info/KEY`, for the evaluation's episodes.",
            "eval_agent_return/NAME": "As `agent_return/NAME`, for the evaluation's episodes.",
            "eval_team_return/NAME": "As `team_return/NAME`, for the evaluation's episodes.",
            "eval_win_rate": "In a turn-based game, the fraction of games that the policy won.",
            "eval_draw_rate": "The fraction of games that were drawn.",
            "eval_loss_rate": "The fraction of games that the policy lost.",
            "eval_cut_off": (
                "The number of episodes that were stopped at `max_steps`, if any were. Their returns count only the "
                "steps played."
            ),
            "eval_episodes": (
                "The number of episodes played. A tuning study logs it when it scores a trial part of the way through."
            ),
            "eval_NAME_METRIC": (
                "One of the metrics above, from an `EvalCallback` with that `name`, such as `eval_hard_mean_reward`. "
                "The second callback without a name is called `2`. If several teams learn, each is evaluated under "
                "its own name."
            ),
            "final_METRIC": (
                "One of the metrics above, from the evaluation that ends `canter train`, `resume` or `sweep`, or a "
                "tuning trial, such as `final_mean_reward` and `final_episodes`. They have a row of their own, by "
                "which reports rank runs."
            ),
        },
    ),
    MetricGroup(
        "Hindsight replay",
        "A run with `hindsight_goals` adds this.",
        {
            "hindsight_share": "The fraction of a batch's steps whose goal was relabeled.",
        },
    ),
    MetricGroup(
        "Ray actors",
        "A run with `n_workers` adds these.",
        {
            "policy_lag": (
                "The mean number of iterations between the weights that collected a rollout and the weights that "
                "learn from it."
            ),
            "actor_steps_per_second": "The env steps that one actor takes in a second, while it is collecting.",
            "learner_waiting": (
                "The fraction of its time that the learner spent getting rollouts. If it is near 1, more actors help."
            ),
            "actor_restarts": "The number of actors that have been replaced since the Trainer started them.",
        },
    ),
    MetricGroup(
        "Held-out episodes",
        "A cloning algorithm with a neural network logs these on the episodes that `validation_percent` holds out.",
        {
            "validation_loss": (
                "The algorithm's loss on held-out steps. If it rises while `loss` falls, the policy is overfitting."
            ),
            "validation_action_error": (
                "The mean squared difference between the policy's actions and the held-out ones. The run keeps the "
                "latest weights that come within 2% of its lowest value."
            ),
            "kept_step": (
                "The step of the weights that the run kept, which are the ones that it then acts with and exports."
            ),
        },
    ),
    MetricGroup(
        "Estimates of a policy's value",
        "A run on a dataset with no env estimates its policy's value from the held-out episodes.",
        {
            "estimate_value": (
                "The policy's estimated discounted return from the first states of those episodes, in the units of "
                "the dataset's rewards."
            ),
            "estimate_low": "The lower end of the 95% interval of `estimate_value`.",
            "estimate_high": "The upper end of that interval.",
            "estimate_logged_value": "The discounted return of the policy that made the dataset.",
            "estimate_gain": "`estimate_value` minus `estimate_logged_value`.",
            "estimate_gain_low": "The lower end of the 95% interval of `estimate_gain`.",
            "estimate_gain_high": "The upper end of that interval.",
            "estimate_verdict": (
                "1 if the policy is better than the one that made the dataset, -1 if it is worse, and 0 if the "
                "interval of the gain includes 0. It is absent unless `estimate_trusted` is 1."
            ),
            "estimate_support": (
                "The fraction of the policy's decisions that resemble decisions in the dataset. Under 0.9 the "
                "estimate is not trusted."
            ),
            "estimate_trusted": (
                "1, or 0 if the support is too low, the episodes are too few, or the doubly robust estimate "
                "contradicts `estimate_value`. At 0, `estimate_value` is a guess."
            ),
            "estimate_doubly_robust": (
                "A second, doubly robust estimate of the value, if the actions are discrete and the dataset records "
                "their probabilities."
            ),
            "estimate_score": "What policies are ranked by: the value minus one standard error.",
            "estimate_episodes": "The number of episodes that the estimate used.",
            "estimate_gamma": "The discount factor of the estimate, which is the run's.",
            "estimate_horizon": "The number of steps that the estimated return sums.",
            "estimate_basis": (
                "A checksum of the episodes, the discount factor and the horizon. Compare only estimates that share it."
            ),
        },
    ),
)

LANGUAGE_METRICS = MetricGroup(
    "Language trainers",
    "SFT, DPO and GRPO write a row for each step.",
    {
        "step": "The training steps since the run began. Each learns from one batch.",
        "seconds": "The wall time of all the run's `train` calls.",
        "steps_per_second": "The speed of the latest step.",
        "learning_rate": "The learning rate of the latest step, after warm-up and any schedule.",
        "grad_norm": "The global norm of the gradient, before `max_grad_norm` clips it.",
        "eval_METRIC": (
            "One of the trainer's metrics on the held-out rows, such as `eval_loss`. The untrained model's are a row "
            "of their own, at step 0."
        ),
        "best_step": (
            "The step of the best weights so far: those with the lowest `eval_loss`, or in GRPO the highest "
            "`eval_mean_reward`."
        ),
    },
)

SHARED_METRICS = {
    "policy_loss": SharedMetric(
        "vpg a2c ppo recurrent_ppo impala mappo",
        "The policy-gradient loss, without the entropy bonus. Its size says little about progress.",
    ),
    "value_loss": SharedMetric(
        "vpg a2c ppo recurrent_ppo impala trpo",
        "The critic's mean squared error against its targets, in normalized units.",
    ),
    "explained_variance": SharedMetric(
        "vpg a2c ppo trpo recurrent_ppo",
        "The fraction of the value targets' variance that the critic explains. 1 is perfect, and at 0 or below the "
        "critic does no better than a constant.",
    ),
    "mean_value": SharedMetric(
        "vpg a2c ppo recurrent_ppo impala mappo trpo dreamer",
        "The critic's mean estimate of the discounted return, in the env's units. If it is far larger than any real "
        "return, the critic is diverging.",
    ),
    "entropy": SharedMetric(
        "vpg a2c ppo recurrent_ppo impala mappo trpo sac crossq tqc xqc cql calql mpo awr iql dreamer",
        "The policy's mean entropy, in nats. For discrete actions, a value near 0 early in training means that the "
        "policy has stopped exploring. For continuous actions it can be negative.",
    ),
    "approx_kl": SharedMetric(
        "ppo recurrent_ppo mappo",
        "An estimate of the KL divergence between the policy that collected the rollout and the updated one. If it "
        "stays well above 0.05, lower `learning_rate` or `n_epochs`.",
    ),
    "clip_fraction": SharedMetric(
        "ppo recurrent_ppo mappo",
        "The fraction of samples whose probability ratio was outside `clip_range`. A large fraction means that "
        "updates are too large.",
    ),
    "learning_rate": SharedMetric(
        "ppo recurrent_ppo mappo",
        "The learning rate of the update, after any schedule or `adaptive_kl`.",
    ),
    "grad_norm": SharedMetric(
        "vpg a2c ppo recurrent_ppo impala mappo trpo dqn pqn dreamer self_play distill bc dt diffusion",
        "The global norm of the gradient, before any clipping. In `vpg` and `trpo` it is that of the policy alone.",
    ),
    "loss": SharedMetric(
        "dqn pqn self_play",
        "The loss on the TD error, in normalized units. It need not fall as the policy improves, because the targets "
        "move.",
    ),
    "critic_loss": SharedMetric(
        "ddpg td3 sac crossq tqc xqc cql calql mpo awr qmix td3_bc iql",
        "The critics' loss against their targets, in normalized units, including any conservative penalty. It need "
        "not fall as the policy improves, but steady growth means that the values are diverging.",
    ),
    "mean_q": SharedMetric(
        "dqn pqn ddpg td3 sac crossq tqc xqc cql calql mpo awr qmix td3_bc iql",
        "The mean value that the critics give to the batch's actions, as a discounted return in the env's units. In "
        "`awr` it is the value of the states. If it is far larger than any real return, the critics are "
        "overestimating.",
    ),
    "exploration_rate": SharedMetric(
        "dqn pqn qmix",
        "Epsilon: the current probability of a random action.",
    ),
    "actor_loss": SharedMetric(
        "ddpg td3 sac crossq tqc xqc cql calql mpo awr iql",
        "The actor's loss. An actor that maximizes Q has about minus its actions' value, in normalized units. In "
        "`mpo`, `awr` and `iql` it is a weighted negative log-likelihood.",
    ),
    "actor_grad_norm": SharedMetric(
        "ddpg td3 sac crossq tqc xqc cql calql td3_bc",
        "The global norm of the actor's gradient.",
    ),
    "ent_coef": SharedMetric(
        "sac crossq tqc xqc cql calql",
        "The temperature that weighs entropy against reward, in the env's units of reward.",
    ),
    "mean_weight": SharedMetric(
        "awr iql",
        "The mean of the weights that actions get from their advantages. If it nears `max_weight`, most are capped "
        "and the fit is close to plain cloning.",
    ),
    "action_gap": SharedMetric(
        "cql calql",
        "The conservative penalty before its weight: a soft maximum of Q over actions, minus the Q of the data's "
        "action, in the env's units. A large gap means that the critics favor actions that the data lacks.",
    ),
    "conservative_weight": SharedMetric(
        "cql calql",
        "The weight of that penalty, after any adaptation and Lagrange multiplier.",
    ),
    "action_error": SharedMetric(
        "distill bc",
        "The mean squared difference between the policy's deterministic action and the one that it imitates, with "
        "continuous actions scaled to [-1, 1] and discrete actions one-hot.",
    ),
}


def described_metrics(cls: Any) -> dict[str, str]:
    """The meaning of each metric that an algorithm's update, or a language trainer's step, logs."""
    shared = {name: x.meaning for name, x in SHARED_METRICS.items() if cls.name in x.algorithms.split()}
    return shared | inherited_entries(cls, "Metrics")
