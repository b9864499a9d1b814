"""What sets self_play apart from Q-learning for one player, and the games that it takes."""

import contextlib
import functools
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pgx
import pytest
from pettingzoo.classic import rps_v2, tictactoe_v3
from PIL import Image

from canter import EnvError, EvalCallback, InvalidHyperparameter, RlError, Trainer
from canter.algorithms import SelfPlay
from canter.algorithms.multi_agent.league import League, Standings
from canter.algorithms.multi_agent.self_play import Match
from canter.cli import main
from canter.envs.setup import EnvSetup
from canter.envs.source import EnvSource
from canter.inference.game_text import stored_games
from canter.steps import Seen, Steps
from canter.training import best_rating
from canter.training.checkpoint.file import CHECKPOINT_FILE
from canter.validation.games import scripted
from canter.validation.tasks import PERFECT, SEARCH
from tests.algorithms.multi_agent import game_envs
from tests.algorithms.multi_agent.game_envs import Cards, Coins, Friends, Three, TugOfWar
from tests.algorithms.profiles import PROFILES
from tests.support import assert_same_tensors, saved

TINY, PGX = PROFILES["self_play"].tiny, "pgx/tic_tac_toe"
QUICK = {"n_envs": 8, "n_steps": 8, "batch_size": 32, "hidden_sizes": [32], "learning_rate": {"start": 2e-2, "end": 0}}
LINES = np.array([[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]])


class Table:
    """A Q-network whose values are the observation."""

    def __init__(self, sign=1):
        self.sign = sign

    def __call__(self, obs):
        return self.sign * obs["q"]

    def legal(self, obs):
        return obs["q"] != 9


def first_legal(obs):
    return obs["action_mask"].argmax()


def seen_on(board, mark):
    planes = np.stack([board == mark, board == -mark], axis=-1).reshape(3, 3, 2)
    return {"observation": planes.astype(np.int8), "action_mask": (board == 0).astype(np.int8)}


def winner(board):
    return next((mark for mark in (1, -1) if (board[LINES] == mark).all(axis=1).any()), 0)


def lost_games(trainer, own, board=None, mark=1):
    """Over every move that the opponent has."""
    board = np.zeros(9, int) if board is None else board
    if winner(board) or board.all():
        return int(winner(board) == -own)
    cells = [trainer.predict(seen_on(board, mark))] if mark == own else np.flatnonzero(board == 0)
    return sum(lost_games(trainer, own, board + mark * (np.arange(9) == cell), -mark) for cell in cells)


@pytest.fixture(scope="module")
def untrained():
    return Trainer("self_play", tictactoe_v3.env, TINY)


def test_targets_change_sign_with_the_mover_and_stop_before_a_worse_move():
    seats, following = np.array([0, 0, 1, 0, 0]), np.array([0, 1, 0, 1, 1])
    values = np.array([[2, 0], [1, 4], [8, 6], [9, 2], [7, 7]], np.float32)
    obs, next_obs = {"seat_to_move": seats}, {"seat_to_move": following, "q": values}
    flags = np.arange(5) == 4, np.arange(5) == 3
    steps = Steps(obs, np.array([0, 0, 1, 1, 0]), np.float32([1, 0, -2, 3, 5]), *flags, next_obs, flags[0], ())
    targets = SelfPlay(gamma=0.5, q_lambda=0.5).targets(Table(), jax.tree.map(lambda x: jnp.array(x[:, None]), steps))
    # For seat 0, backwards: 5; 3 - 2 / 2; -2 + 8 / 2; (2 - 4) / 4; 1 + (-0.5 + 2) / 4.
    assert targets[:, 0].tolist() == [1.375, -0.5, -2, 2, 5]


def test_the_rating_is_the_one_that_predicts_the_score():
    standings = Standings.start(1)._replace(ratings=jnp.array([0.0, 500.0]))
    after, points = jax.jit(standings.after), np.float32(np.arange(4000) % 4 > 0)
    assert after(np.zeros(4000, int), points).rating == pytest.approx(400 * np.log10(3), abs=0.5)
    assert after(np.ones(4000, int), 1 - points).rating == pytest.approx(500 - 400 * np.log10(3), abs=0.5)
    assert after(np.full(4000, -1), points).rating == 0
    # 400 / ln(10) / sqrt(4001 * 3/4 * 1/4)
    assert after(np.zeros(4000, int), points).standard_error() == pytest.approx(6.34, abs=0.01)


def test_the_pool_keeps_selves_from_across_the_run_with_their_ratings():
    league, step = League(0.0, (0.0, 0.0, 0.0), Standings.start(3)), jax.jit(League.after_update)
    for update in np.arange(1, 21, dtype=np.float32):
        league = step(League(update, league.pool, league.standings._replace(rating=10 * update)))
    assert [*league.pool, *league.standings.ratings] == [13, 19, 9, 0, 130, 190, 90]


def test_a_past_self_makes_only_its_own_seats_moves():
    whole, obs = np.zeros(16, np.int32), {"q": np.tile(np.float32([1, 2]), (16, 1)), "seat_to_move": np.arange(16) % 2}
    match = Match(np.where(np.arange(16) < 2, 1, -1), whole, np.zeros((16, 2), np.float32), np.zeros(16, np.float32))
    act = functools.partial(SelfPlay().act, League(Table(), (Table(-1),), Standings.start(1)), deterministic=False)
    seen = Seen(obs, whole > 0, np.full(16, 3, np.float32))
    actions, _, noted = jax.jit(act)(match._replace(total=match.total + 2), seen, jax.random.key(0))
    assert actions.tolist() == [1, 0] + [1] * 14
    # A game's result takes in what was paid before the last move, and for it.
    last = Steps(obs, actions, np.float32([-1, -5, -7, 0] * 4), (), (), (), (), noted)
    assert SelfPlay().relabel(last, None).extras.total[:3].tolist() == [4, 0, -2]


@pytest.mark.parametrize("n_workers", [0, pytest.param(2, marks=pytest.mark.convergence)])
def test_values_hold_through_second_moves_payments_in_mid_game_and_time_limits(n_workers):
    def value(coins, action):
        best = max((value(coins - action, x) for x in (1, 2) if x <= coins - action), default=0)
        return 300 - 0.9 * best if action == 1 else -100 + 0.9 * best

    with Trainer("self_play", Coins, QUICK | {"gamma": 0.9}, n_workers=n_workers) as trainer:
        trainer.train(6400)
    for coins in range(2, 6):
        exact = [value(coins, 1), value(coins, 2)]
        assert trainer.q_values(coins, action_mask=[1, 1]) == pytest.approx(exact, abs=10)
        assert trainer.predict(coins, action_mask=[1, 1]) == 1 + np.argmax(exact)
    assert trainer.value(1, action_mask=[1, 0]) == pytest.approx(300, abs=10)
    with pytest.raises(InvalidHyperparameter, match="pass action_mask="):
        trainer.predict(3)


@pytest.mark.extended
def test_the_policy_is_shown_its_seat_if_the_observation_hides_it():
    trainer = Trainer("self_play", TugOfWar, QUICK)
    trainer.train(1280)
    assert [trainer.predict({"observation": 1, "seat": seat}) for seat in (0, 1)] == [1, 2]
    with pytest.raises(InvalidHyperparameter, match="needs the seat"):
        trainer.predict(1)


@pytest.mark.parametrize(("name", "needs_seat"), [("Windy", True), ("OutOfDate", True), ("Mirrored", False)])
def test_views_that_differ_need_not_tell_a_player_its_side(name, needs_seat):
    assert ("seat" in EnvSource(getattr(game_envs, name)).spec.observation_space.spaces) == needs_seat


def test_the_best_policy_is_the_latest_whose_rating_is_not_clearly_under_an_earlier_one(tmp_path, monkeypatch):
    trainer = Trainer("self_play", Coins, TINY, log_dir=tmp_path)

    def is_kept(rating, margin):
        monkeypatch.setattr(best_rating, "rating_of", lambda _: best_rating.Score(rating, margin))
        return bool(best_rating.BestRating(trainer).look())

    # A lucky start bars nothing, and a slow decline does not lower the bar.
    ratings = [(900, 800), (500, 20), (470, 20), (450, 20), (600, 20), (540, 20), (540, 50)]
    assert [is_kept(*rating) for rating in ratings] == [True, True, True, False, True, False, True]
    assert CHECKPOINT_FILE.read_header(tmp_path / "best.safetensors").score == 580


@pytest.mark.parametrize(
    ("name", "env", "cause"),
    [
        ("self_play", Friends, "zero-sum.*5 and 5"),
        ("self_play", Three, "has 3 agents"),
        ("self_play", Cards, "the other cannot see"),
        ("self_play", game_envs.HideAndSeek, "the other cannot see"),
        ("self_play", game_envs.Pennies, "depends on a move that no observation showed"),
        ("self_play", game_envs.Unrecorded, r"last\(\) gave a player -?[13]00, but its `rewards`.* came to 0"),
        ("self_play", rps_v2.env, "act at once"),
        ("self_play", "pgx/kuhn_poker", "the other cannot see"),
        ("self_play", "pgx/2048", "for two players"),
        ("self_play", "CartPole-v1", "needs a turn-based game"),
        ("ppo", Coins, "Use self_play"),
        ("mappo", Coins, "Use self_play"),
    ],
)
def test_what_it_cannot_learn_is_refused_by_cause(name, env, cause):
    with pytest.raises((EnvError, InvalidHyperparameter), match=cause):
        Trainer(name, env)


def test_games_are_scored_for_the_policy_from_both_seats(untrained):
    result = untrained.evaluate(21, opponent="random")
    for game, moves in enumerate(result.moves):
        board = np.zeros(9, int)
        for count, cell in enumerate(moves):
            assert count % 2 != game % 2 or cell == untrained.predict(seen_on(board, (-1) ** count))
            board[cell] = (-1) ** count
        assert result.returns[game] == winner(board) * (-1) ** game
    assert result.win_rate == np.mean(result.returns == 1) and result.loss_rate == np.mean(result.returns == -1)
    assert result.by_seat[1]["win_rate"] == np.mean(result.returns[1::2] == 1)
    assert result.win_rate + result.draw_rate + result.loss_rate == pytest.approx(1) and result.n_distinct > 15


def test_one_game_does_not_pass_for_many(untrained):
    with pytest.warns(UserWarning, match="count as 2"):
        assert untrained.evaluate(8, opponent=first_legal).n_episodes == 2
    mirrored = untrained.evaluate(20, opponent=untrained)
    assert mirrored.n_distinct > 10 and mirrored.moves[::2] == mirrored.moves[1::2] and mirrored.mean_reward == 0


@pytest.mark.parametrize(
    ("opponent", "cause"),
    [(lambda obs: 0, "played 0, but the legal moves were"), (3, "must be"), ("randm", "no checkpoint")],
)
def test_a_bad_opponent_is_refused(untrained, opponent, cause):
    with pytest.raises(RlError, match=cause):
        untrained.evaluate(4, opponent=opponent)


@pytest.mark.extended
def test_in_pgx_whoever_starts_has_seat_0_and_is_paid():
    envs = EnvSource(pgx.make("tic_tac_toe")).open(16)
    assert not envs.reset_all(0)["seat_to_move"].any()
    steps = [envs.step(np.full(16, cell)) for cell in (0, 3, 1, 4, 2)]
    assert steps[0].obs["seat_to_move"].all() and (steps[-1].rewards == 1).all() and steps[-1].terminated.all()


def test_the_scripted_opponents_win_and_block():
    assert scripted(PERFECT, 0)(seen_on(np.array([1, 0, 0, 0, 0, 0, 0, 0, 0]), -1)) == 4
    planes, mask = np.zeros((6, 7, 2), bool), np.ones(7, np.int8)
    planes[3:, 5, 1] = True
    assert scripted(SEARCH, 0)({"observation": planes, "action_mask": mask}) == 5
    planes[5, :3, 0] = True
    assert scripted(SEARCH, 0)({"observation": planes, "action_mask": mask}) == 3


@pytest.mark.extended
def test_a_compiled_run_resumes_exactly_and_keeps_its_best_rating(tmp_path):
    callback = EvalCallback(32, n_episodes=2, name="own")
    trainer = Trainer("self_play", PGX, TINY | {"schedule_steps": 2000}, log_dir=tmp_path / "run", callbacks=callback)
    trainer.train(640)
    bar = max(result.rating - result.rating_margin for _, result in callback.history)
    latest = max(step for step, result in callback.history if result.rating + result.rating_margin > bar)
    for name in ("best.safetensors", "best_eval_own.safetensors"):  # The run's own, and the callback's.
        best = CHECKPOINT_FILE.read_header(tmp_path / "run" / name)
        assert (best.score, best.iterations * TINY["n_envs"] * TINY["n_steps"]) == (bar, latest)
    trainer.save(tmp_path / "half.safetensors")
    resumed = Trainer.from_checkpoint(tmp_path / "half.safetensors")
    for each in (trainer, resumed):
        each.train(320)
    assert_same_tensors(saved(resumed, tmp_path)[1], saved(trainer, tmp_path)[1])
    anew = Trainer("self_play", PGX, init_from=trainer)
    obs = seen_on(np.zeros(9, int), 1)
    assert anew.q_values(obs) == pytest.approx(trainer.q_values(obs)) and anew.state.standings.rating == 0


@pytest.mark.extended
def test_the_commands_play_film_and_export_a_game(in_tmp_path, monkeypatch, capsys):
    def run(words):
        monkeypatch.setattr(sys, "argv", ["canter", *words.split()])
        try:
            main()
        except SystemExit as stop:
            assert not stop.code
        return capsys.readouterr().out

    trainer = Trainer("self_play", "pettingzoo/tictactoe_v3", TINY, env_kwargs={"screen_height": 60})
    trainer.save("it.safetensors")
    printed = json.loads(run("eval it.safetensors --episodes 6 --opponent it.safetensors --opening-moves 3 --json"))
    assert printed["win_rate"] == printed["loss_rate"] and len(printed["by_seat"]) == 2
    moves = trainer.evaluate(1).moves[0]
    text = run("play it.safetensors")
    assert [int(line[-1]) for line in text.splitlines() if " plays " in line] == moves
    assert "".join(text.splitlines()[2:5]).replace(" ", "").index("X") == moves[0]
    run("play it.safetensors --video game.gif")
    with Image.open("game.gif") as film:
        assert film.n_frames == len(moves) + 1
    run("export it.safetensors it.onnx")
    session, masks = onnxruntime.InferenceSession("it.onnx"), np.eye(9, dtype=np.float32)
    inputs = {"obs.observation": np.zeros((9, 3, 3, 2), np.float32), "obs.action_mask": masks}
    assert session.run(None, inputs)[0].tolist() == list(range(9))


@pytest.mark.extended
def test_a_game_is_printed_in_its_envs_own_text(tmp_path):
    Trainer("self_play", game_envs.Printed, TINY).save(path := tmp_path / "it.safetensors")
    lines = list(stored_games(path, game_envs.Printed, EnvSetup(), 0, True, None, (None, None), 2, 10))
    assert lines[1:5] == ["1. X plays 1", "   0 left", "   after 1", "The policy wins, with a return of 300."]
    assert lines[-1] == "The policy loses, with a return of -300."


@pytest.mark.convergence
@pytest.mark.parametrize("env", [PGX, tictactoe_v3.env])
def test_with_its_defaults_it_cannot_be_beaten_at_tic_tac_toe(env):
    trainer = Trainer("self_play", env)
    trainer.train()
    assert lost_games(trainer, 1) == lost_games(trainer, -1) == trainer.evaluate(1000).loss_rate == 0


def test_timing_a_game_to_choose_its_workers_makes_only_legal_moves(monkeypatch):
    monkeypatch.setattr("canter.envs.source.usable_cores", lambda: 2)
    monkeypatch.setattr("canter.envs.source._SECONDS_WORTH_A_WORKER", 1e6)
    source = EnvSource("pettingzoo/tictactoe_v3")
    for _ in range(5):  # Seven moves that ignore the mask are legal about one time in twenty.
        with contextlib.closing(source.open(2, workers=None)) as envs:
            assert envs.n_envs == 2
