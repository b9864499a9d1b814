"""`canter collect`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from canter.cli.options import EnvArgs, PlayedOptions, Wrappers, env_setup
from canter.cli.training import Device, OwnEnv
from canter.config.paths import user_path
from canter.errors import InvalidHyperparameter


def collect(
    origin: Annotated[
        str, Argument(metavar="DIR", help="A run folder or a checkpoint file. With `--random`, an env instead.")
    ],
    out: Annotated[Path, Argument(metavar="FILE", help="The dataset folder to write, such as `data/expert-v0`.")],
    episodes: Annotated[int, Option(min=1, metavar="N", help="The number of episodes to record.")] = 100,
    seed: Annotated[
        int, Option(metavar="S", help="The seed of the first episode. Episode i uses this seed plus i.")
    ] = 0,
    at_random: Annotated[
        bool, Option("--random", help="Record a random policy, in the env that is given in place of `DIR`.")
    ] = False,
    stochastic: Annotated[
        bool, Option("--stochastic", help="Sample actions, as in training, instead of acting deterministically.")
    ] = False,
    epsilon: Annotated[
        float, Option(metavar="P", help="The probability of replacing the policy's action with a random one.")
    ] = 0.0,
    max_steps: Annotated[int, Option(min=1, metavar="N", help="Truncate an episode after N steps.")] = 100_000,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a dataset that is already there.")] = False,
    env: OwnEnv = None,
    env_args: EnvArgs = None,
    wrappers: Wrappers = None,
    reset_options: PlayedOptions = None,
    device: Device = None,
) -> None:
    """Record a policy's episodes as a Minari dataset."""
    from canter.config.kinds import Seed, parse
    from canter.data.minari_folder import check_destination

    seed, out = parse("--seed", seed, Seed), user_path(out)
    if not 0 <= epsilon <= 1:
        raise InvalidHyperparameter(f"--epsilon must be in [0, 1], got {epsilon}.")
    if at_random and (env or stochastic or epsilon or device):
        raise InvalidHyperparameter("--random takes its env in place of DIR, and none of a policy's options.")
    if not at_random and not user_path(origin).exists():
        raise InvalidHyperparameter(f"There is no run at {origin}. To play an env of that name, give --random.")
    check_destination(out, overwrite)
    from canter.inference import collecting

    checkpoint, env = (None, origin) if at_random else (origin, env)
    player = collecting.collect(
        checkpoint,
        env,
        out,
        episodes,
        seed,
        deterministic=not stochastic,
        epsilon=epsilon,
        max_steps=max_steps,
        overwrite=overwrite,
        device=device,
        setup=env_setup(env_args, wrappers, reset_options),
    )
    print(f"Recorded {player.n_steps:,} steps in {episodes:,} episodes; mean return {player.reward / episodes:.1f}.")
    print(f"Dataset: {out}")
