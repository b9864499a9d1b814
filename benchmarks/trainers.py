"""One library on one training row: `python -m benchmarks.trainers LIBRARY ROW [CORES]`."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness import keep_to
from benchmarks.workloads import AS_THE_PEERS, SLOW_ENV, WORKLOADS, Workload

TRIALS = 2
Train = Callable[[int], object]
"""Trains for that many more env steps, a multiple of the workload's unit."""


def canter(work: Workload, folder: str) -> Train:
    os.environ["CANTER_CACHE_DIR"] = ""
    from canter import Trainer
    from canter.algorithms.registry import ALGORITHMS

    # An algorithm object takes no preset.
    config = AS_THE_PEERS[work.algorithm] | work.config
    algorithm = ALGORITHMS[work.algorithm](n_envs=work.n_envs, hidden_sizes=work.hidden_sizes, **config)
    return Trainer(algorithm, work.env, log_dir=folder, progress=False).train


def stable_baselines(work: Workload, folder: str, package: str = "stable_baselines3") -> Train:
    from stable_baselines3.common.env_util import make_vec_env

    algorithm = getattr(__import__(package), work.algorithm.upper())
    envs = make_vec_env(work.env, work.n_envs, seed=0)
    model = algorithm("MlpPolicy", envs, policy_kwargs={"net_arch": list(work.hidden_sizes)}, seed=0, **work.config)
    return lambda steps: model.learn(steps, reset_num_timesteps=False)


def sbx(work: Workload, folder: str) -> Train:
    return stable_baselines(work, folder, "sbx")


def rlox(work: Workload, folder: str) -> Train:
    from rlox.algorithms.dqn import DQN
    from rlox.algorithms.ppo import PPO
    from rlox.algorithms.sac import SAC

    if work.algorithm == "ppo":
        return PPO(work.env, n_envs=work.n_envs, clip_vloss=False, **work.config).train
    config = {key.replace("update_interval", "update_freq"): value for key, value in work.config.items()}
    options = {"hidden": work.hidden_sizes[0], **config}
    model = DQN(work.env, double_dqn=False, **options) if work.algorithm == "dqn" else SAC(work.env, **options)

    def train(steps: int) -> None:
        model.train(steps)
        model.learning_starts = 0  # It would otherwise warm up again in each call.

    return train


def rejax(work: Workload, folder: str) -> Train:
    import jax
    import rejax

    config, sizes = work.config, {"hidden_layer_sizes": work.hidden_sizes}
    if work.algorithm == "ppo":
        options = {
            "num_envs": work.n_envs,
            "num_steps": config["n_steps"],
            "num_epochs": config["n_epochs"],
            "num_minibatches": work.n_envs * config["n_steps"] // config["batch_size"],
            "max_grad_norm": 0.5,
            "agent_kwargs": {"activation": "tanh", **sizes},
        }
    else:
        # It updates after each step of its envs, so their number sets the ratio. It keeps its own, smaller, buffer.
        options = {
            "num_envs": config["train_freq"],
            "batch_size": config["batch_size"],
            "fill_buffer": config["learning_starts"],
            "agent_kwargs": {"activation": "relu"},
        }
        options |= sizes if work.algorithm == "sac" else {"ddqn": False, "target_update_freq": 1000, "polyak": 0.0}
    algorithm = getattr(rejax, work.algorithm.upper()).create(env=work.env, learning_rate=3e-4, **options)
    chunk = {"ppo": 32_768, "dqn": 1024, "sac": 100}[work.algorithm]
    algorithm = algorithm.replace(
        total_timesteps=chunk, eval_freq=chunk, skip_initial_evaluation=True, eval_callback=lambda *_: ()
    )
    advance = jax.jit(lambda state: algorithm.train(train_state=state)[0])
    states = [algorithm.init_state(jax.random.PRNGKey(0))]

    def train(steps: int) -> int:
        for _ in range(calls := -(-steps // chunk)):
            states[0] = advance(states[0])
        jax.block_until_ready(states)
        return calls * chunk

    return train


def rltools(work: Workload, folder: str) -> Train:
    import rltools

    config, width = work.config, work.hidden_sizes[0]
    env = {"path": str(Path(__file__).with_name("rltools_pendulum")), "observation_dim": 3, "action_dim": 1}
    options = {"ACTOR_HIDDEN_DIM": width, "CRITIC_HIDDEN_DIM": width, "N_ENVIRONMENTS": work.n_envs}
    options |= {"GAMMA": config["gamma"], "OPTIMIZER_ALPHA": config["learning_rate"], "STEP_LIMIT": 10**9}
    if work.algorithm == "ppo":
        stride = work.n_envs * config["n_steps"]
        options |= {
            "ON_POLICY_RUNNER_STEPS_PER_ENV": config["n_steps"],
            "N_EPOCHS": config["n_epochs"],
            "BATCH_SIZE": config["batch_size"],
            "LAMBDA": config["gae_lambda"],
            "ACTION_ENTROPY_COEFFICIENT": config["ent_coef"],
            "NORMALIZE_OBSERVATIONS": config["normalize_obs"],
        }
    else:
        stride = work.n_envs
        options |= {
            "ACTOR_BATCH_SIZE": config["batch_size"],
            "CRITIC_BATCH_SIZE": config["batch_size"],
            "N_WARMUP_STEPS": config["learning_starts"],
            "REPLAY_BUFFER_CAP": config["buffer_size"],
        }
    os.environ["RL_TOOLS_FORCE_MKL"] = "1"  # It would otherwise fall back on slower products.
    state = getattr(rltools, work.algorithm.upper())(env, enable_evaluation=False, **options).State(0)

    def train(steps: int) -> None:
        for _ in range(steps // stride):
            state.step()

    return train


LIBRARIES = {"Canter": canter, "SB3": stable_baselines, "rlox": rlox, "SBX": sbx, "rejax": rejax, "RLtools": rltools}


def steps_per_second(train: Train, steps: int) -> float:
    start = time.perf_counter()
    done = train(steps)
    return (done if isinstance(done, int) else steps) / (time.perf_counter() - start)


def serve(library: str, work: Workload) -> None:
    """Answers each line of input with one timed call. Start-up is importing, compiling and a first short call.

    The first `TRIALS` calls are brief: they serve to choose a peer's number of cores.
    """
    replies, start = os.fdopen(os.dup(1), "w"), time.perf_counter()
    os.dup2(2, 1)  # Some libraries print.
    # Only Canter's call has a fixed cost, a checkpoint and a curve at its end, which a short call would magnify.
    length = 3.0 if library == "Canter" else 0.8
    with tempfile.TemporaryDirectory() as folder:
        train = LIBRARIES[library](work, folder)
        steps = work.unit * (1 + work.config.get("learning_starts", 0) // work.unit)
        train(steps)
        startup, steps = time.perf_counter() - start, work.unit
        while steps / steps_per_second(train, steps) < length / 5:
            steps *= 4
        print(json.dumps({"startup_seconds": startup}), file=replies, flush=True)
        for n_done, _ in enumerate(sys.stdin, 1):
            speed = steps_per_second(train, steps)
            steps = work.unit * max(1, round(speed * (length / 3 if n_done < TRIALS else length) / work.unit))
            if work.turn_steps and n_done >= TRIALS:
                steps = work.turn_steps
            print(json.dumps({"steps_per_second": speed}), file=replies, flush=True)


if __name__ == "__main__":
    library, row, *cores = sys.argv[1:]
    if cores:
        keep_to(int(cores[0]))
    serve(library, SLOW_ENV if row == "slow_env" else WORKLOADS[row])
