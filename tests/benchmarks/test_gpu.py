import pytest
import torch

from benchmarks import gpu


def test_tiny_mode_prints_the_device_and_every_row(capsys):
    gpu.main(tiny=True)
    output = capsys.readouterr().out
    assert output.startswith("Device: ")
    for row in ("gae,", "td_lambda,", "vtrace,", "retrace,", "RolloutBuffer.append", "PPO CartPole"):
        assert f"\n| {row}" in output
    assert "nan" not in output


def test_without_a_gpu_it_points_to_tiny_mode(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="--tiny"):
        gpu.main()
