import jax
import jax.numpy as jnp
import numpy as np
import torch

from canter.networks.recurrent import LSTM, Memory


def test_the_lstm_equals_pytorchs_restarted_at_each_episode():
    rng, lstm, peer = np.random.default_rng(0), LSTM(jax.random.key(0), 2, 3), torch.nn.LSTMCell(2, 3)
    gates = np.r_[3:6, 0:3, 6:12]  # PyTorch has the forget gate second.
    given = {"weight_ih": lstm.of_input.weight, "weight_hh": lstm.of_hidden, "bias_ih": lstm.of_input.bias}
    peer.load_state_dict({k: torch.tensor(np.array(v)[gates]) for k, v in given.items()} | {"bias_hh": torch.zeros(12)})
    inputs, first = rng.normal(size=(9, 4, 2)).astype(np.float32), rng.random((9, 4)) < 0.3
    start = rng.normal(size=(2, 4, 3)).astype(np.float32)
    found, memory = lstm(Memory(*jnp.asarray(start)), jnp.asarray(inputs), jnp.asarray(first)), torch.tensor(start)
    for t in range(9):
        memory = peer(torch.tensor(inputs[t]), tuple(x * torch.tensor(~first[t, :, None]) for x in memory))
        np.testing.assert_allclose([found.hidden[t], found.cell[t]], torch.stack(memory).detach(), atol=1e-5)
