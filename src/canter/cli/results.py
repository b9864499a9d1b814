"""`canter report`, `play` and `export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from canter.cli.games import OpeningMoves, Rivals, opponent_in
from canter.cli.options import EnvArgs, PlayedOptions, Wrappers, env_setup
from canter.cli.teams import brief_returns
from canter.cli.training import Device, OwnEnv
from canter.config.paths import user_path
from canter.errors import InvalidHyperparameter

if TYPE_CHECKING:
    from canter.reports.comparison import Task

Stored = Annotated[Path, Argument(metavar="DIR", help="A run folder, or a checkpoint file.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a file that is already there.")]


def report(
    paths: Annotated[
        list[Path],
        Argument(metavar="DIR...", help="Run folders, or folders that contain run folders, such as a sweep's."),
    ],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="The report's folder. By default a new folder in `runs/`.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a report that is already in `--out`.")] = False,
) -> None:
    """Compare runs in an HTML report, with its plots as PNG files too."""
    from canter.reports.comparison import sort_into_tasks
    from canter.reports.reading import read_runs
    from canter.runs.folder import unused_folder

    left_out: list[str] = []
    tasks, folder = (
        sort_into_tasks(read_runs(paths, left_out.append)),
        user_path(out) if out else unused_folder("report"),
    )
    from canter.reports.page import PAGE, write_report

    write_report(tasks, left_out, folder, overwrite)
    print_rankings(tasks)
    for problem in left_out:
        print(f"Warning: {problem}")
    print(f"Report: {folder / PAGE}")


def print_rankings(tasks: "list[Task]") -> None:
    from canter.reports.comparison import cautions
    from canter.reports.page import own_return, rounded, span
    from canter.runs.status import interquartile_mean

    for task in tasks:
        for ranking in task.rankings:
            print(f"{task.name}{'' if ranking is task else ', the other runs'}, IQM of the {ranking.score_name}:")
            groups = {group.label: group for group in ranking.groups}
            for label, (seeds,), estimate in ranking.standings:
                spread = f"95% interval {span(estimate)}, {len(seeds)} runs" if estimate.interval else "1 run"
                own = {name: groups[label].own_scores(name, ranking.measure or "") for name in ranking.own_metrics}
                more = "".join(
                    f"; {name} {rounded(interquartile_mean(x))}{note}" for name, (x, note) in own.items() if len(x)
                )
                print(f"  {label}: {rounded(estimate.value)} ({spread}){more}")
        names = [name for name in task.own_returns if "team_return/" in name] or task.own_returns * (not task.rankings)
        for group in task.groups if names else ():
            print(f"{task.name}, {group.label}: {'; '.join(f'{name} {own_return(group, name)}' for name in names)}")
        for caution in cautions(task):
            print(f"Note on {task.name}: {caution}")


def play(
    path: Stored,
    video: Annotated[
        Path | None, Option(metavar="FILE", help="The video to write, ending in `.gif` or `.mp4`.")
    ] = None,
    episodes: Annotated[int, Option(min=1, metavar="N", help="The number of episodes to record.")] = 1,
    seed: Annotated[
        int, Option(min=0, metavar="S", help="The seed of the first episode. Episode i uses this seed plus i.")
    ] = 0,
    max_steps: Annotated[int, Option(min=1, metavar="N", help="Cut off an episode after N steps.")] = 5000,
    fps: Annotated[
        int | None,
        Option(min=1, max=1000, metavar="N", help="The video's frames per second. By default the env's `render_fps`."),
    ] = None,
    stochastic: Annotated[
        bool, Option("--stochastic", help="Sample actions, as in training, instead of acting deterministically.")
    ] = False,
    overwrite: Overwrite = False,
    env: OwnEnv = None,
    env_args: EnvArgs = None,
    wrappers: Wrappers = None,
    reset_options: PlayedOptions = None,
    opponents: Rivals = None,
    opening_moves: OpeningMoves = None,
    device: Device = None,
) -> None:
    """Record a video of a trained agent.

    No display is needed. For a turn-based game, leave out `--video` to print the game as text.
    """
    from canter.reports.video import check_video_path, write_video

    setup, against = env_setup(env_args, wrappers, reset_options), (opponent_in(path, opponents), opening_moves)
    if video is None:
        from canter.inference.game_text import stored_games

        for line in stored_games(path, env, setup, seed, not stochastic, device, against, episodes, max_steps):
            print(line)
        return
    video = user_path(video)
    check_video_path(video, overwrite)
    from canter.inference.video import filming

    with filming(path, env, setup, seed, not stochastic, device, *against) as film:
        write_video(video, film.frames(episodes, max_steps), fps or film.fps)
    for number, (total, length, ended) in enumerate(film.episodes, start=1):
        returns = brief_returns(film.own_returns[number - 1], total)
        print(f"Episode {number}: return {returns} in {length:,} steps{'' if ended else ', cut off by --max-steps'}")
    print(f"Video: {video}")


def export(
    path: Stored,
    file: Annotated[Path, Argument(metavar="FILE", help="The model to write, ending in `.onnx`.")],
    overwrite: Overwrite = False,
) -> None:
    """Export a trained policy as an ONNX model."""
    if file.suffix.lower() != ".onnx":
        raise InvalidHyperparameter(f"The model {file} must end in .onnx.")
    from canter.trainer import Trainer

    with Trainer.from_checkpoint(path, device="cpu") as trainer:
        trainer.export(file, overwrite=overwrite)
    from canter.inference.onnx_model import describe

    print(*describe(user_path(file)), f"Model: {file}", sep="\n")
