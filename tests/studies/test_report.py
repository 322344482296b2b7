import json
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest

import dt_cnt
from dt_cnt.studies.report import figures
from dt_cnt.studies.report.records import read_runs
from tests.studies.fakes import evaluation, fake, table

NAMES = ["=1+1", "<b>x</b>", "a_b%", "[x](y)|\\input{z}", "two\nlines"]


def arm(method, scores, game="Breakout", **options):
    for seed, score in enumerate(scores):
        fake(f"{game}-{method}-{seed}", score, seed, game, method=method, **options)


@pytest.fixture
def report(cli, monkeypatch):
    def run(*folders, rendered=False):
        if not rendered:  # which takes most of a report's time
            monkeypatch.setattr(figures, "_render", lambda page: (b"", b""))
        code, out, error = cli("report", *folders or ["study"])
        assert code == 0, error
        return out

    return run


def test_scores_verdicts_and_aggregates(report):
    arm("baseline", [10, 20, 30])
    arm("only-noise", [110, 111, 112])
    arm("cnt", [100, 101, 102])
    arm("baseline", [-21, -3, 15], "Pong")
    arm("cnt", [-3, -3, 15], "Pong")
    out = report("study", "study/Pong-cnt-0")
    first = table("atari")[0]
    assert [first[key] for key in ("game", "method", "seeds")] == ["Breakout", "baseline", "3"]
    found = [float(first[key]) for key in ("mean", "std", "95% low", "human %")]
    assert found == pytest.approx([20, 10, 20 - 24.84, 100 * 18 / 28], abs=0.01)
    rows = table("comparisons")
    assert [row["verdict"] for row in rows] == [
        "cnt is better than baseline",
        "cnt is worse than only-noise",
        "no detectable difference",
    ]
    # At 5% / 3, the normal formula gives (2.394 + 0.842)² (108 + 324) / 6² = 126, and t adds two.
    assert [row["seeds needed"] for row in rows] == ["", "", "128"]
    assert "cnt is worse than only-noise" in out
    across = {row["measure"]: float(row["value"]) for row in table("across-games")}
    assert across == pytest.approx(
        {
            "IQM of baseline": (100 * 8 / 28 + 50 + 100 * 18 / 28 + 100) / 4,
            "IQM of cnt": (50 + 100 + 100 * 98 / 28 + 100 * 99 / 28) / 4,
            "P(cnt beats baseline)": (1 + 5.5 / 9) / 2,
        }
    )
    page = Path("runs/report/report.html").read_text()
    assert re.findall(r'src="(.{10})', page) == ["data:image"] * 4
    assert re.findall(r'href="(.*?)"', page) == [f"#{x}" for x in re.findall(r' id="(.*?)"', page)]
    drawn = ["Scores", "Differences", "Learning curves", "Achieved against target return"]
    markdown = Path("runs/report/report.md").read_text()
    assert markdown.startswith("On Breakout, cnt is better")
    assert page.index("On Breakout, cnt is better") < page.index("<h2")
    for titles in re.findall(r"<h2.*?>(.*)</h2>", page), re.findall(r"## (.*)", markdown):
        assert titles[:5] == [*drawn, "Summary"]


def test_held_out_loss_is_drawn_only_where_no_scores_were_logged(report):
    run = fake("a", 5)
    run.metrics.write_text(run.metrics.read_text().replace("score@90", "other", 1))
    report()
    drawn = {path.stem for path in Path("runs/report").glob("*.png")}
    assert drawn == {"report-scores", "report-targets", "report-held-out"}


def test_an_interval_that_excludes_zero_without_a_finding_names_the_correction(report):
    for game, ours in (("Breakout", 12.5), ("Qbert", 10), ("Pong", 10)):
        arm("baseline", [10, 11, 12], game)
        arm("cnt", [ours, ours + 1, ours + 2], game)
    # With 4 degrees of freedom, t = 2.5 / (2 / 3) ** 0.5 = 3.06 has p = 0.038, and there are three.
    assert "(95% interval +0.2 to +4.8); no detectable difference after Holm's" in (out := report())
    assert out.count("Holm") == 1


def test_one_sentence_names_every_control_that_a_claim_holds_against(report):
    for game, ours in (("Breakout", 100), ("Qbert", 10)):
        arm("baseline", [10, 11, 12], game)
        arm("only-noise", [9, 11, 12], game)
        arm("cnt", [ours, ours + 1, ours + 2], game)
    assert report().startswith(
        "On Breakout, cnt is better than baseline and only-noise. "
        "There is no detectable difference in 2 of the 4 comparisons"
    )


@pytest.mark.parametrize(
    ("other", "label"),
    [
        ({"data": "bb"}, "data=bb"),
        ({"played": {"protocol": "published"}}, "protocol=published"),
        ({"played": {"max_steps": 100}}, "max_steps=100"),
        ({"optim.lr": 0.03}, "optim.lr=0.03"),
        ({"cnt.width": 4}, "cnt.width=4"),
        ({"noise": "laplace"}, "Laplace"),
    ],
)
def test_runs_that_differ_are_never_pooled(other, label, report):
    fake("a", 1, 0, cnt=True)
    fake("b", 2, 1, cnt=True, checkpoint_every=7, device="cuda")
    fake("c", 30, 2, cnt=True, **other)
    report()
    rows = {row["mean"]: row for row in table("atari")}
    assert sorted(rows) == ["1.5", "30.0"]
    assert label in rows["30.0"]["game"] + rows["30.0"]["method"]


def test_games_with_other_settings_are_not_aggregated(report):
    arm("cnt", [1, 2])
    arm("cnt", [1, 2], "Pong", steps=10)
    arm("cnt", [1, 2], "Qbert", steps=10)
    report()
    assert [row["games"] for row in table("across-games")] == ["Pong; Qbert"]


@pytest.mark.parametrize("source", ["dqn-replay", "collected"])
@pytest.mark.parametrize("protocol", ["published", "data"])
def test_published_scores_stand_only_beside_their_like(source, protocol, report):
    fake("a", 5, source=source, played={"protocol": protocol, "sticky": 0})
    report()
    like = (source, protocol) == ("dqn-replay", "published")
    assert ("76.9" in Path("runs/report/report.md").read_text()) == like


def test_only_the_final_models_first_evaluation_counts(report):
    run = fake("a", 5)
    run.write(run.evals / "rollout-1.json", evaluation({90: 777}))
    run.write(run.evals / "rollout-2.json", evaluation({90: 888}, "published", update=50))
    run.write(run.evals / "rollout-3.json", evaluation({90: 6}, "published"))
    report()
    assert [(r["protocol"], r["mean"]) for r in table("atari")] == [
        ("data", "5.0"),
        ("published", "6.0"),
    ]


def test_scores_from_training_are_not_drawn_under_another_protocol():
    run = fake("a", 5)
    run.write(run.evals / "rollout-1.json", evaluation({90: 6}, "published"))
    records = read_runs([run.folder]).records
    assert {r.task["protocol"]: len(r.metrics) for r in records} == {
        "data": 2,
        "published": 0,
    }


def test_runs_that_do_not_count_are_listed(report):
    fake("a", 5)
    fake("copy", 5, noise="laplace")  # which the baseline ignores
    with fake("killed", None).metrics.open("a") as file:
        file.write('{"upd')
    fake("damaged", 5).result.write_text('{"format_version": 1}')
    fake("nan", float("nan"))
    (unplayed := fake("unplayed", None)).write(unplayed.result, {"update": 100})
    out = report()
    reasons = {Path(row["run"]).name: row["reason"] for row in table("left-out")}
    assert reasons["killed"] == "unfinished, at update 50 of 100"
    assert "same settings and seed" in reasons["copy"]
    assert "eval-rollout" in reasons["unplayed"]
    assert out.count("Left out") == len(reasons) == 5
    assert [row["seeds"] for row in table("atari")] == ["1"]


def test_names_stay_text(report):
    class Page(HTMLParser):
        def handle_starttag(self, tag, _):
            tags.add(tag)

        def handle_data(self, data):
            texts.add(data)

    tags, texts = set(), set()
    for seed, name in enumerate(NAMES):
        Path(name).parent.mkdir(exist_ok=True)
        fake("run", seed or None, seed).folder.rename(name)
    report(*NAMES, rendered=True)
    assert table("left-out")[0]["run"] == "'=1+1"
    assert [row["run"] for row in table("runs")] == [*NAMES[1:4], "two\\nlines"]
    Page().feed(Path("runs/report/report.html").read_text())
    assert "b" not in tags
    assert set(NAMES[:4]) <= texts
    latex = Path("runs/report/report.tex").read_text()
    assert r"a\_b\%" in latex
    assert r"\textless{}b\textgreater{}x" in latex
    assert r"{[}x{]}(y)\textbar{}\textbackslash{}input\{z\}" in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_and_fits_the_page(report):
    arm("baseline", range(40))
    arm("cnt", range(40))
    for seed, name in enumerate(NAMES):
        fake(name, seed, seed, "Pong")
    report()
    body = r"\begin{document}\input{runs/report/report}\end{document}"
    for preamble in (r"\usepackage{graphicx}", ""):
        Path("paper.tex").write_text(r"\documentclass{article}" + preamble + body)
        log = subprocess.check_output(["pdflatex", "-halt-on-error", "paper"], text=True)
        assert "Float too large" not in log
        assert ("Overfull" in log) == (not preamble)
    assert Path("runs/report/report.tex").read_text().count("study/") == 85


def test_real_runs_of_both_tasks_and_of_the_first_release(trained, report, cli):
    sizes = {"data.train_images": 20, "data.test_images": 4, "train.validate_every": 2}
    done = dt_cnt.train_vision(
        sizes | {"task": "sort-of-clevr", "cnt": True, "steps": 4, "channels": 2}
    )
    Path("played").mkdir()
    for file in trained.glob("*.*"):
        Path("played", file.name).write_bytes(file.read_bytes())
    out = cli("eval-rollout", "played", "--seeds=2", "--max-steps=150", "--json")[1]
    report("runs", "played", Path(__file__).parents[1] / "released/v1", rendered=True)
    assert float(table("atari")[0]["mean"]) == json.loads(out)["targets"][0]["mean"]
    rows = {row["accuracy"]: row for row in table("vision")}
    assert float(rows["overall"]["mean"]) == pytest.approx(100 * done["accuracy"])
    assert float(rows["unary"]["question only"]) == 100 * done["question_only"]["accuracy_unary"]
    assert Path("runs/report/report-noise-levels.png").exists()
    assert all("damaged" not in row["reason"] for row in table("left-out"))


def test_a_folder_without_runs_is_refused(refused):
    assert "no run folder" in refused("report", ".")
    assert "not a folder" in refused("report", "missing")


def test_a_run_that_takes_no_target_is_compared_with_one_that_does(report):
    arm("baseline", [10, 11, 12])
    for seed in range(3):
        run = fake(f"critic-{seed}", None, seed, policy="critic")
        run.write(run.result, evaluation({None: 50 + seed}))
    report("study", "--control=baseline")
    assert [row["verdict"] for row in table("comparisons")] == ["critic is better than baseline"]


def test_estimates_at_several_target_returns_are_drawn(report):
    shutil.copytree(Path(__file__).parents[1] / "released/v9/estimated", "study")
    path = Path("study/result.json")
    result = json.loads(path.read_text())
    first = result["estimates"][0]
    result["estimates"] = [first | {"target_return": x, "estimate": x / 2} for x in (1, 2)]
    path.write_text(json.dumps(result))
    report()
    assert Path("runs/report/report-targets.png").exists()
