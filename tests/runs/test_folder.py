import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from canter import CheckpointError
from canter.runs.curve import draw_curve
from canter.runs.folder import RunFolder, unused_folder
from canter.runs.sinks import JsonLines, TensorBoard


def test_a_resume_drops_rows_past_its_checkpoint_and_a_row_cut_by_a_crash(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\r\n\n{"step": 2}\n{"step": 3}\n{"step": 4, "mean_r')
    folder = RunFolder(tmp_path)
    sink = JsonLines(folder)
    sink.start({"step": 2}, {})
    sink.write({"step": 3, "loss": 0.5})
    assert folder.read_metrics() == [{"step": 1}, {"step": 2}, {"step": 3, "loss": 0.5}]


def test_tensorboard_reads_the_rows_without_those_that_a_resume_dropped(tmp_path):
    folder = RunFolder(tmp_path)
    for start, rows in ((0, [(1, 0.5), (2, 9.0)]), (1, [(2, 0.25)])):
        sink = TensorBoard(folder)
        sink.start({"step": start}, {})
        for step, loss in rows:
            sink.write({"step": step, "loss": loss})
        sink.close(None)
    assert [(x.step, x.value) for x in EventAccumulator(str(tmp_path)).Reload().Scalars("loss")] == [
        (1, 0.5),
        (2, 0.25),
    ]


@pytest.mark.parametrize("rest", ['oops\n{"step": 3}\n', '{"step": 2, "loss": "n/a"}\n'])
def test_a_damaged_row_is_named_and_kept(rest, tmp_path):
    text = '{"step": 1}\n' + rest
    (tmp_path / "metrics.jsonl").write_text(text)
    with pytest.raises(CheckpointError, match="Line 2"):
        JsonLines(RunFolder(tmp_path)).start({"step": 3}, {})
    assert (tmp_path / "metrics.jsonl").read_text() == text


def test_a_folder_has_one_writer(tmp_path):
    with RunFolder(tmp_path).recording(), pytest.raises(CheckpointError, match="Another run is writing"):
        RunFolder(tmp_path).claim(overwrite=True)


def test_a_file_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(CheckpointError, match="Cannot write to the run folder"):
        RunFolder(tmp_path / "file").claim(overwrite=True)


def test_names_stay_text(in_tmp_path):
    folder = unused_folder("ppo", "../ALE/Pong $(x)")
    assert folder.parent.name == "runs" and folder.name.startswith("ppo-.._ALE_Pong_x_")
    assert len({unused_folder("ppo") for _ in range(5)}) == 5  # Jobs that start together must not share one.
    draw_curve([{"step": 1, "mean_reward": 2}], r"$\notacommand$", in_tmp_path / "curve.png")
    assert (in_tmp_path / "curve.png").stat().st_size > 1000
