"""Using the policy that a run has learned: acting, its values, evaluation and export."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from canter.config.kinds import (
    Count,
    LargeCount,
    Seed,
    parse,
)
from canter.config.paths import user_path
from canter.envs.source import EnvSource, share_an_env
from canter.envs.vec_env import HostEnvs
from canter.errors import InvalidHyperparameter
from canter.estimation.estimate import Estimate
from canter.inference.compiled_playing import CompiledGames
from canter.inference.evaluation import Evaluation
from canter.inference.held_out import HeldOutEstimates
from canter.inference.match_choice import match_for
from canter.inference.matches import Limits
from canter.inference.policy import Inference, Policy
from canter.inference.predictions import Predictions, write_predictions
from canter.inference.values import Values
from canter.steps import Tree
from canter.training.backend import stepping_on
from canter.training.options import Options
from canter.training.run import Run
from canter.training.run_envs import env_label

_EVALUATION_ENVS = 16


class Agent:
    """The part of a `Trainer` that does not train."""

    def _adopt(self, run: Run, options: Options) -> None:
        self._run, self._options = run, options
        self._inference = Inference(run.learner, run.record.schema, has_env=bool(run.record.env_name))
        self._games = CompiledGames(self._inference)
        self._values, self._estimates = Values(run.learner), HeldOutEstimates(run.held_out)
        self._evaluated_in: str | None = None
        self._policies_made = itertools.count()

    def predict(self, obs: Tree, deterministic: bool = True, *, action_mask: Any = None) -> Tree:
        """Return the policy's action for one observation, or its actions for a batch.

        Observations are raw: the run's own normalization is applied for you. Several threads may call `predict` at
        once, but not while `train` runs. In a loop, `policy()` is faster.

        Args:
            obs: One observation as the env returns it, or a batch `[n, ...]`. For several agents it is a dict by agent.
                A policy that learned from a table also takes a table, or a dict of columns for one row.
            deterministic: Whether to take the policy's most likely or greedy action. False samples as the policy
                explores.
            action_mask: The legal actions, as 1 for each legal option and 0 for each other. Pass it if the env gives
                its mask apart from the observation, as in `info`.

        Returns:
            The action or actions as NumPy, in the env's units and within its bounds. A policy that learned from a table
                returns the table's own action values.

        Raises:
            InvalidHyperparameter: The policy is recurrent, stacks frames or reads rewards. Use `policy()` instead.
            DimensionMismatch: `obs` does not fit the observation space, as 300 does not fit a `uint8` Box.
            NonFiniteError: `obs` or the action holds NaN or infinity.
        """
        if self._inference.is_recurrent or self._inference.reads_reward or self._run.learner.algorithm.frame_stack > 1:
            raise InvalidHyperparameter(
                f"A {self._run.record.algorithm} policy acts on the episode so far, and predict would take every step "
                "for the first. Use policy = trainer.policy(): policy.reset() as each episode starts, then "
                f"policy.act(obs{', reward' * self._inference.reads_reward}) at each step."
            )
        return self._inference.predict_by_name(obs, bool(deterministic), self._policy_seed(), action_mask)

    def value(self, obs: Tree, *, action_mask: Any = None, state: Tree = None) -> Any:
        """Return the critic's state value V(obs): the expected discounted return, in the env's units of reward.

        Every algorithm with a critic has this method, unless its policy is recurrent. One that learns only Q-values
        returns the Q-value of `predict(obs)`. Several critics give their mean.

        The result does not depend on the scale that `normalize_reward` uses, but with `clip_reward` it sums clipped
        rewards. The values of "sac", "crossq", "tqc" and "xqc" include the entropy bonus of later steps, and those of
        "cql" and "calql" are lowered by their conservative penalty.

        Args:
            obs: One raw observation or a batch `[n, ...]`, as for `predict`.
            action_mask: The legal actions, as for `predict`.
            state: The global state of a multi-agent env, `env.state()`. It is required if the critic reads one.

        Returns:
            A number, or an array `[n]` for a batch. For several agents it is a dict of those by agent.

        Raises:
            InvalidHyperparameter: The algorithm has no critic, or its policy is recurrent.
        """
        return self._values.value(self._inference, obs, action_mask, state)

    def q_values(self, obs: Tree, action: Tree = None, *, action_mask: Any = None) -> Any:
        """Return the critic's action values Q(obs, action), in the env's units of reward.

        The algorithms that learn Q-values have this method: "dqn", "pqn", "self_play", "ddpg", "td3", "sac", "crossq",
        "tqc", "xqc", "mpo", "td3_bc", "iql", "cql" and "calql". The notes on `value` apply here too.

        Args:
            obs: One raw observation or a batch `[n, ...]`, as for `predict`.
            action: One action or a batch, in the env's units. One observation can go with a batch of actions, and one
                action with a batch of observations.
            action_mask: The legal actions, as for `predict`.

        Returns:
            The Q-value of `action`: a number, or `[n]` for a batch. With no `action` and a Discrete space, the Q-values
                of all actions, `[n_actions]` or `[n, n_actions]`, with -inf for a masked one. With no `action` and any
                other space, the Q-value of `predict(obs)`.

        Raises:
            InvalidHyperparameter: The algorithm learns no Q-values, or its policy is recurrent.
            DimensionMismatch: `obs` or `action` does not fit its space.
        """
        return self._values.q_values(self._inference, obs, action, action_mask)

    def action_probabilities(self, obs: Tree, *, action_mask: Any = None) -> Any:
        """Return the probability of each discrete action, as `predict(obs, deterministic=False)` samples them.

        For "dqn" and "pqn" these are the epsilon-greedy probabilities.

        Args:
            obs: One raw observation or a batch `[n, ...]`, as for `predict`.
            action_mask: The legal actions, as for `predict`.

        Returns:
            An array `[n_options]`, or `[n, n_options]` for a batch. If an action has several discrete parts, their
                probabilities are concatenated, as in an action mask. For several agents it is a dict by agent.

        Raises:
            InvalidHyperparameter: The actions are continuous, or the policy is recurrent or has no such probabilities.
        """
        return self._values.action_probabilities(self._inference, obs, action_mask)

    def policy(self, deterministic: bool = True) -> Policy:
        """Return a snapshot of the current policy, for acting step by step.

        Unlike `predict`, a `Policy` keeps its recurrent state and frame stack between calls. Further training does not
        change it, so another thread may use it while `train` runs.

        Args:
            deterministic: Whether it takes the most likely or greedy action. False samples as the policy explores.

        Returns:
            A `Policy`. Call its `reset()` at the start of each episode, and its `act(obs)` at each step.
        """
        return Policy(self._inference, deterministic, self._policy_seed())

    def evaluate(
        self,
        n_episodes: int = 10,
        seed: int = 0,
        *,
        deterministic: bool = True,
        env: Any = None,
        env_kwargs: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        max_steps: int | None = None,
        opponent: Any = None,
        opening_moves: int | None = None,
    ) -> Evaluation:
        """Run the policy for whole episodes, and return their undiscounted returns and statistics.

        Episodes run in the real env, even if training uses its JAX port. Every episode that starts is run to its end,
        so short episodes get no extra weight. Evaluating does not affect training, with one exception: an env object
        that cannot be copied is borrowed, and its training episodes then restart.

        A `JaxEnv` is evaluated in a compiled loop, with returns summed in float64, unless it calls back into Python. If
        the env or the policy gives a bad value there, the episodes are repeated step by step so that the error can name
        the step. A `JaxEnv` that is passed as `env` is traced in each call, and compiled only if it has changed.

        Args:
            n_episodes: The number of episodes. A turn-based game is played from each seat in turn.
            seed: The seed of the episodes. In a Python env, episode `i` is reset with `seed + i`.
            deterministic: Whether to take the policy's most likely or greedy action. False samples as the policy
                explores.
            env: Another env to evaluate in. Pass it unwrapped, since the run's wrappers are added. By default it is the
                run's `eval_env`, or else its `env`.
            env_kwargs: Overrides of the env's arguments for this evaluation, key by key.
            options: Overrides of the `options` for `reset`, key by key.
            max_steps: The length at which an episode is cut off, with a warning. None cuts off at 100,000 steps, and if
                all of the first episodes last that long, takes the env to be endless and runs no more.
            opponent: In a turn-based game, who plays the other seat: "random", a function of the observation, a Trainer
                or the path of a run. With `teams`, a dict from a team's name to one of those.
            opening_moves: In a turn-based game, the number of random moves that start each game. None is 2 if both
                players are deterministic trained policies, and otherwise 0.

        Returns:
            An `Evaluation`. For a turn-based game it also has `win_rate`, `draw_rate` and `loss_rate`.

        Raises:
            EnvError: The run has no env and none was given, or the env failed.
            NonFiniteError: A reward, an observation or an action was NaN or infinite.
        """
        n_episodes, seed = parse("n_episodes", n_episodes, Count), parse("seed", seed, Seed)
        max_steps, run = parse("max_steps", max_steps, LargeCount | None), self._run
        match = match_for(run, self._inference, opponent, opening_moves, bool(deterministic), seed)
        with contextlib.ExitStack() as stack:
            source = stack.enter_context(run.envs.to_play_in(env, env_kwargs, options)) or run.source
            self._evaluated_in = env_label(source.name, source.variant)
            # A user's env may be costly to make, so no more are made than training has.
            n_envs = _EVALUATION_ENVS if source.id or source.jax_env else run.learner.algorithm.n_envs
            envs = stack.enter_context(self._envs_to_play_in(source, min(n_episodes, n_envs, _EVALUATION_ENVS)))
            limits = Limits(n_episodes, seed, max_steps, self._options.progress, source.info_keys)
            return match.evaluate(envs, limits, functools.partial(self._games.player, self._inference, source))

    def estimate(self) -> Estimate:
        """Estimate the policy's value without an env, from the episodes of the dataset that the run held out.

        The estimate is a discounted return at the run's `gamma`. To use other episodes, call `canter.estimate_value`.

        Returns:
            An `Estimate`, with its confidence interval and a comparison with the policy that made the log.

        Raises:
            DatasetError: The run has no dataset or no held-out episodes, or this policy cannot be estimated from them.
        """
        return self._estimates.of(self._inference)

    def write_predictions(self, path: str | Path, *, context: int = 5, horizon: int = 25, seed: int = 0) -> Predictions:
        """Draw the predictions of Dreamer's world model beside a real episode, as a PNG.

        The exploring policy runs one episode. The model sees its first observations, and predicts the following ones
        from the actions alone.

        Args:
            path: The PNG file to write.
            context: The number of real observations that the model sees.
            horizon: The number of further observations that it predicts, unless the episode ends sooner.
            seed: The seed of the episode.

        Returns:
            A named tuple of the `real` and the `predicted` observations, each `[time, ...]`, and the `context` used.

        Raises:
            InvalidHyperparameter: The algorithm is not "dreamer".
        """
        counts = parse("context", context, Count), parse("horizon", horizon, Count), parse("seed", seed, Seed)
        with self._envs_to_play_in(self._run.source, 1) as envs:
            return write_predictions(self._run.learner, envs, user_path(path), *counts)

    def export(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the deterministic policy as an ONNX model, which runs without Canter or JAX.

        The model maps raw observations `obs`, `[batch, ...]`, to `action` in the env's units. It is compared with the
        policy in onnxruntime before it is written. Exporting needs the `onnx` extra.

        Args:
            path: The file to write, such as "policy.onnx".
            overwrite: Whether to replace a file that is already there.

        Raises:
            RlError: The file exists, or the policy cannot be converted, or the model acts differently from the policy.
        """
        from canter.inference.export import export_onnx

        export_onnx(self._inference, user_path(path), overwrite)

    @contextlib.contextmanager
    def _envs_to_play_in(self, source: EnvSource, n_envs: int) -> Iterator[HostEnvs]:
        loop = self._run.loops.get(True)
        training = loop.envs if loop else None
        with stepping_on(self._run.learner.device, source), source.for_evaluation(n_envs, training) as envs:
            if loop and share_an_env(envs, training):
                loop.restart_episodes()
            yield envs

    def _policy_seed(self) -> tuple[int, ...]:
        return self._run.record.seed, 3, next(self._policies_made)
