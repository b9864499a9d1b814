import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from canter.networks import Actor, Architecture
from canter.networks.encoders import make_encoder
from canter.spaces import space_from_json, space_to_json
from canter.steps import Spec
from tests.probe_envs import NUMBER


def box(low, high):
    return spaces.Box(np.array(low, np.float32), np.array(high, np.float32))


@pytest.mark.parametrize("xp", [np, jnp])
def test_unit_actions_map_onto_the_bounds(xp):
    decode = Spec(NUMBER, box([0, -1], [10, 3])).decode_action
    assert decode(xp.array([[0.0, 0], [-1, 1], [-7, 7]])).tolist() == [[5, 1], [0, 3], [0, 3]]


@pytest.mark.parametrize("xp", [np, jnp])
def test_an_entry_without_both_bounds_is_only_clipped(xp):
    largest = np.finfo(np.float32).max
    decode = Spec(NUMBER, box([0, -np.inf, -largest], [np.inf, np.inf, largest])).decode_action
    assert decode(xp.array([[-3.0, -3, -3], [4, 4, 4]])).tolist() == [[0, -3, -3], [4, 4, 4]]


def test_multi_discrete_has_a_logit_for_each_option():
    spec = Spec(NUMBER, spaces.MultiDiscrete([[2, 3], [4, 5]]))
    actor = Actor(jax.random.key(0), spec, Architecture((4,), "tanh", orthogonal=True))
    action, log_prob = actor(jnp.zeros((1, 1))).sample_and_log_prob(jax.random.key(1))
    assert actor.network(jnp.zeros(1)).shape == (14,)
    assert log_prob.item() == pytest.approx(-np.log(120))
    assert spec.decode_action(action).shape == (1, 2, 2)


def test_features_are_one_hot_choices_scaled_bytes_and_plain_numbers():
    space = spaces.Dict(
        [
            ("c", spaces.Discrete(3, start=5)),
            ("b", spaces.Box(0, 255, (1,), np.uint8)),
            ("a", spaces.Box(0, 9, (), int)),
        ]
    )
    spec = Spec(space, spaces.Discrete(2))
    obs = spec.encode_observation({"c": 6, "b": [51], "a": 7})
    encoder = make_encoder(jax.random.key(0), spec, Architecture((), "relu"))
    assert obs["b"].dtype == np.uint8
    assert encoder(obs).tolist() == pytest.approx([7, 0.2, 0, 1, 0])
    assert encoder.size == 5


@pytest.mark.parametrize(
    "space",
    [
        box([-np.inf, 0.1], [0.3, np.inf]),
        spaces.Box(0, 255, (84, 84), np.uint8),
        spaces.Box(-np.inf, np.inf, (2,), np.int64),
        spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Dict({"x": spaces.MultiBinary([2, 3])})]),
        spaces.MultiDiscrete([[2, 3]], start=[[1, -1]]),
    ],
)
def test_spaces_survive_strict_json(space):
    text = json.dumps(space_to_json(space), allow_nan=False)
    assert space_from_json(json.loads(text)) == space
    assert len(text) < 300


@pytest.mark.parametrize("n_rows", [1, 3, 3000])
def test_a_decoded_action_is_a_new_array_in_its_spaces_dtype_for_any_batch(n_rows):
    reals, choices = (
        Spec(NUMBER, spaces.Box(np.array([0, -1]), np.array([10, 3]), dtype=float)),
        Spec(NUMBER, spaces.Discrete(3)),
    )
    for spec, row, expected in ((reals, np.float32([0.5, -3]), [7.5, -1]), (choices, np.int32(2), 2)):
        for leading in ((n_rows,), (2, n_rows), (n_rows,)):
            given = np.broadcast_to(row, leading + row.shape)
            for _ in range(2):
                action = spec.decode_action(given)
                assert (action.shape, action.dtype) == (given.shape, spec.action_space.dtype)
                assert (action == expected).all()
                action[...] = 0


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize("start", [0, -2])
def test_choices_are_counted_from_zero_inside(xp, start):
    space = spaces.Tuple([spaces.Discrete(3, start=start), spaces.MultiDiscrete([2, 3], start=[0, start])])
    spec = Spec(space, space)
    one, several = spec.encode_observation((xp.array([start + 2]), xp.array([[1, start + 1]])))
    assert (one.tolist(), several.tolist(), one.dtype, several.dtype) == ([2], [[1, 1]], np.int32, np.int32)
    one, several = spec.decode_action((xp.array([[2, 1, 1]], np.int32), xp.zeros((1, 0))))
    assert (one.tolist(), several.tolist()) == ([start + 2], [[1, start + 1]])
