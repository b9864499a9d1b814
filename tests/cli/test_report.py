import base64
from html.parser import HTMLParser

from tests.reports.folders import write_run
from tests.support import run_python


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.rows, self.text = set(), [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href") and value[0] != "#"]
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")
        self.in_cell = tag in ("td", "th", "span", "i")

    def handle_data(self, data):
        self.text += data
        if getattr(self, "in_cell", False):
            self.rows[-1][-1] += data.replace("\xa0", " ")


def test_the_page_holds_its_pictures_and_the_right_figures(canter, in_tmp_path):
    for gamma, scores in ((0.9, [1, 2, 3, 10]), (0.5, [20, 20, 20, 20])):
        for seed, score in enumerate(scores):
            rows = [0, {"step": 200, "mean_reward": score, "entropy": 0.5, "seconds": 4}]
            folder = write_run(in_tmp_path / "sweep" / f"{gamma}-{seed}", rows, {"gamma": gamma}, seed=seed)
    with (folder / "metrics.jsonl").open("a") as cut_by_a_crash:
        cut_by_a_crash.write('{"step": 300, "mean_reward": 99')

    assert "ppo gamma=0.9: 2.5 (95% interval 1 to 10, 4 runs)" in canter("report", "sweep")
    (out,) = (in_tmp_path / "runs").iterdir()
    page, pictures = Page(out / "report.html"), [out / f"{kind}-1.png" for kind in ("curves", "scores", "diagnostics")]
    assert page.sources == [f"data:image/png;base64,{base64.b64encode(x.read_bytes()).decode()}" for x in pictures]
    assert ["ppo gamma=0.9", "4", "2.5", "1 to 10", "1", "10"] in page.rows
    assert ["ppo gamma=0.5", "", "1.00 (1.00 to 1.00)"] in page.rows
    assert ["ppo gamma=0.9", "0.00 (0.00 to 0.00)", ""] in page.rows
    assert ["gamma", "0.5", "0.9"] in page.rows


def test_names_stay_text_and_doubtful_runs_are_pointed_out(canter, in_tmp_path):
    text = r"""<script>"&amp;'$\nothing$"""
    rows = [{"step": 1, "mean_reward": 1, text: 2}]
    write_run(in_tmp_path / "all" / "<b>short", rows, {text: text, "total_timesteps": 9}, env=text)
    write_run(in_tmp_path / "all" / "again", rows, {text: text, "total_timesteps": 9}, env=text)
    write_run(in_tmp_path / "all" / "empty", [], {text: "_other"}, env=text)
    canter("report", "all", "--out", "out")
    page = Page(in_tmp_path / "out" / "report.html")
    assert not page.tags & {"script", "b"}
    assert [text, text, "_other"] in page.rows
    for caution in ("where they stopped: <b>short", "no mean return: empty", "A seed is repeated"):
        assert caution in page.text


def test_the_page_labels_each_kind_of_score_and_names_what_it_left_out(canter, in_tmp_path):
    write_run(in_tmp_path / "a", [5, {"step": 100, "final_mean_reward": 7}])
    write_run(in_tmp_path / "b", [9], algorithm="dqn\udcff")
    (write_run(in_tmp_path / "c", [1]) / "metrics.jsonl").write_text('{"step": 30\n')
    (in_tmp_path / "notes").mkdir()
    output = canter("report", "a", "b", "c", "notes", "--out", "out")
    assert "Maze, IQM of the final evaluation:\n  ppo: 7 (1 run)\n" in output
    assert "Maze, the other runs, IQM of the last mean return:\n  dqn?: 9 (1 run)\n" in output
    page = Page(in_tmp_path / "out" / "report.html")
    assert ["a", "ppo", "0", "100", "2", "7", "final evaluation"] in page.rows
    assert ["b", "dqn?", "0", "100", "2", "9", "last mean return"] in page.rows
    for text in ("c is left out: Line 1 of", "There is no run in notes"):
        assert text in output and text in page.text


def test_a_report_is_replaced_only_when_asked_and_needs_no_jax(canter, in_tmp_path):
    write_run(in_tmp_path / "online", [1])
    write_run(in_tmp_path / "offline", [{"step": 1, "loss": 2}], algorithm="bc", env="", dataset="expert")
    arguments = ["report", str(in_tmp_path / "offline"), str(in_tmp_path / "online"), "--out", str(in_tmp_path)]
    code = f"import sys; from canter.cli import app; app({arguments}, standalone_mode=False); print(*sys.modules)"
    assert not {"jax", "torch", "numba"} & set(run_python(code).split())
    assert "not ranked" in Page(in_tmp_path / "report.html").text

    (in_tmp_path / "curves-mine.png").write_text("mine")
    assert "--overwrite" in canter("report", "offline", "--out", ".", status=2)
    assert (in_tmp_path / "scores-2.png").exists()
    canter("report", "offline", "--out", ".", "--overwrite")
    assert sorted(file.name for file in in_tmp_path.glob("*.png")) == ["curves-1.png", "curves-mine.png"]
