"""Comparing any arms, plotting against a setting, and output for a paper."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import ttest_ind

from dt_cnt.studies.report import figures, stats, verdicts
from dt_cnt.studies.report.pooling import pool
from dt_cnt.studies.report.records import Record
from dt_cnt.training import resolver
from tests.studies.fakes import fake, table

LOW, HIGH = [10, 12, 14], [30, 33, 39]


@pytest.fixture
def report(cli, monkeypatch):
    """Run it without drawing, which takes most of the time."""
    monkeypatch.setattr(figures, "draw_all", lambda *_: [])

    def run(*options):
        code, out, error = cli("report", "study", *options)
        assert code == 0, error
        return out

    return run


def arm(scores, label=None, **chosen):
    for seed, score in enumerate(scores):
        run = fake(f"{len(list(Path().glob('study/*')))}", score, seed, **chosen)
        saved = json.loads(run.config.read_text())
        run.write(run.config, saved | {"settings": saved["settings"] | {"name": label}})


def pairs():
    return [(row["on"], row["method"], row["against"]) for row in table("comparisons")]


def test_named_arms_are_tested_against_the_control(report):
    arm(LOW, "slow", **{"optim.lr": 1e-4})
    arm(HIGH, "fast", **{"optim.lr": 1e-2})
    arm([9, 13, 15], "wide", **{"model.width": 128})
    assert "pass --control" in report()
    assert list(table("summary")[0]) == ["task", "seeds", "fast", "slow", "wide"]
    assert "On Breakout, fast is better than slow." in report("--control=slow")
    fast, wide = table("comparisons")
    expected = ttest_ind(HIGH, LOW, equal_var=False)
    assert (fast["verdict"], fast["rules out"]) == ("fast is better than slow", "")
    found = [float(fast[key]) for key in ("95% low", "95% high", "p")]
    assert found == pytest.approx([*expected.confidence_interval(), 2 * expected.pvalue])
    low, high = ttest_ind([9, 13, 15], LOW, equal_var=False).confidence_interval()
    assert wide["rules out"] == f"a gain over {high:.1f} or a loss over {-low:.1f}"


def test_a_group_is_named_by_its_own_setting_when_another_has_more_arms(report):
    for steps in (100, 200):
        arm(LOW, "plain", steps=steps)
    arm(HIGH, "wide", steps=100, **{"model.width": 256})
    arm(HIGH, "fast", steps=200, **{"optim.lr": 1e-2})
    report("--control=plain")
    assert pairs() == [
        ("Breakout (train.steps=100)", "wide", "plain"),
        ("Breakout (train.steps=200)", "fast", "plain"),
    ]


def test_groups_and_arms_are_in_the_order_of_their_numbers(report):
    for steps in (1000, 300):
        arm(LOW, "plain", steps=steps)
        for rate in (0.01, 1e-5, 0.002):
            arm(HIGH, f"rate {rate}", steps=steps, **{"optim.lr": rate})
    report("--control=plain")
    assert pairs() == [
        (f"Breakout (train.steps={steps})", f"rate {rate}", "plain")
        for steps in (300, 1000)
        for rate in (1e-5, 0.002, 0.01)
    ]


def test_arms_at_a_ceiling_are_not_called_equal_or_short_of_seeds(report):
    arm([500] * 3, "slow", **{"optim.lr": 1e-4})
    arm([500] * 3, "fast", **{"optim.lr": 1e-2})
    assert "with scores that vary" in report("--control=slow")
    assert table("comparisons")[0]["verdict"] == "cannot be tested: no score varies between seeds"


def test_a_setting_is_a_control_for_each_method(report):
    for method in ("baseline", "cnt"):
        arm(LOW, method=method, **{"optim.lr": 0.001})
        arm(HIGH, method=method, **{"optim.lr": 0.01})
    report("--control=optim.lr=1e-3")
    assert [pair[1:] for pair in pairs()] == [
        (f"{method} (optim.lr=0.01)", f"{method} (optim.lr=0.001)")
        for method in ("baseline", "cnt")
    ]
    for control in ([], ["--control=baseline"]):
        report(*control)
        assert pairs() == [(f"Breakout (optim.lr={lr})", "cnt", "baseline") for lr in (0.001, 0.01)]


def test_a_name_that_covers_several_methods_names_the_row(report):
    for regime, width in (("narrow", 32), ("wide", 128)):
        for method in ("baseline", "only-noise", "cnt-plus"):
            arm(LOW, regime, method=method, **{"model.width": width})
    report()
    assert pairs() == [
        (f"Breakout: {regime}", "cnt-plus", control)
        for regime in ("narrow", "wide")
        for control in ("baseline", "only-noise")
    ]


def test_cnt_is_not_tested_against_a_baseline_with_other_settings_unless_asked(report):
    arm(LOW, **{"model.dropout": 0.3})
    arm(HIGH, cnt=True)
    report()
    assert pairs() == []
    report("--control=baseline")
    assert pairs() == [("Breakout", "cnt (model.dropout=0)", "baseline (model.dropout=0.3)")]


def test_cloning_is_labelled_as_such(report):
    arm(LOW)
    arm(LOW, policy="bc")
    arm(HIGH, policy="bc", top_fraction=0.1)
    arm(HIGH, top_fraction=0.1)
    report("--control=%BC")
    assert {pair[1:] for pair in pairs()} == {
        (name, "10%BC") for name in ("baseline", "BC", "baseline, best 10%")
    }


def test_mistaken_options_are_refused(refused):
    arm(LOW, "slow")
    for width in (4, 8):
        arm(LOW, cnt=True, **{"cnt.width": width})
    assert "Did you mean slow?" in refused("report", "study", "--control=slwo")
    assert "fits several arms" in refused("report", "study", "--control=cnt")
    assert "Did you mean optim.lr?" in refused("report", "study", "--by=lr")
    assert "two numeric values" in refused("report", "study", "--by=model.policy")


def test_a_retuned_preset_changes_no_report(report, monkeypatch):
    arm(LOW)
    arm(HIGH, game="Pong")
    report()
    before = Path("runs/report/report.md").read_text()
    assert "IQM of baseline" in before
    Path("retuned.toml").write_text("train.steps = 5")
    monkeypatch.setattr(resolver, "preset_file", lambda *_: Path("retuned.toml"))
    report()
    assert Path("runs/report/report.md").read_text() == before


def test_by_gives_each_arm_a_line_even_where_the_data_changes(report):
    for size, gain in ((1000, 5), (9000, -1)):
        common = {"transitions": size, "data": str(size)}
        arm(LOW, f"{size} steps", **common)
        arm([score + gain for score in LOW], f"{size} steps", cnt=True, **common)
    report("--by=transitions")
    assert [(row["on"], row["method"], row["value"], row["gain"]) for row in table("by")] == [
        ("Breakout", "baseline", "1000.0", ""),
        ("Breakout", "baseline", "9000.0", ""),
        ("Breakout", "cnt", "1000.0", "5.0"),
        ("Breakout", "cnt", "9000.0", "-1.0"),
    ]


def test_output_for_a_paper(cli):
    for width in (32, 64):
        arm(LOW, **{"model.width": width})
        arm(HIGH, cnt=True, **{"model.width": width})
    fake("killed", None, 7)
    fake("damaged", 1, 8).result.write_text("{")
    out = Path("runs/report")
    out.mkdir(parents=True)
    (out / "report-noise-levels.png").touch()
    assert cli("report", Path("study").resolve(), "--by=model.width")[0] == 0
    latex = (out / "report-summary.tex").read_text()
    assert r"12.0 $\pm$ 2.0 & \textbf{34.0 $\pm$ 4.6} \\" in latex
    assert all(f"\n\\{rule}rule\n" in latex for rule in ("top", "mid", "bottom"))
    assert "| 12.0 ± 2.0 | **34.0 ± 4.6** |" in (out / "report.md").read_text()
    drawn = {"scores", "differences", "by", "learning", "targets", "unfinished"}
    for suffix in ("png", "pdf"):
        assert {path.stem[7:] for path in out.glob(f"*.{suffix}")} == drawn
    assert (out / "report-by.pdf").read_bytes().startswith(b"%PDF")
    curve = [row for row in table("curves") if row["finished"] == "no" and "loss" in row["measure"]]
    assert [(row["run"], row["update"], row["value"]) for row in curve] == [
        ("study/killed", "20", "0.05"),
        ("study/killed", "50", "0.02"),
    ]
    assert not any(bytes(Path.cwd()) in path.read_bytes() for path in out.iterdir())


@pytest.mark.parametrize("seeds", [3, 10])
@pytest.mark.parametrize("control", [None, "baseline", "cnt-plus"])
def test_equal_arms_are_called_different_in_about_one_study_in_twenty(control, seeds, monkeypatch):
    monkeypatch.setattr(stats, "seeds_needed", lambda *_: None)  # slow, and no part of a verdict
    rng, sizes = np.random.default_rng(0), {"cnt.width": 1, "cnt.features": 1}

    def claims(gain):
        records = [
            Record("", seed, {"game": game}, {"cnt.method": method} | sizes, score=score)
            for game in ("Pong", "Qbert")
            for method in ("baseline", "only-noise", "cnt", "cnt-plus")
            for seed, score in enumerate(rng.normal(gain * (method == "cnt"), 1, seeds))
        ]
        return any(
            test.result.detected for test in verdicts.run_tests(pool(records, control), control)
        )

    assert np.mean([claims(0) for _ in range(600)]) <= 0.065  # 5%, and 1.7 standard errors
    assert np.mean([claims(12) for _ in range(20)]) > 0.9


def test_an_arms_name_stays_text_as_a_heading(report):
    arm(LOW, "=1+1")
    arm(HIGH, "<b>a_b%", cnt=True)
    report()
    assert list(table("summary")[0])[2:] == ["'=1+1", "<b>a_b%"]
    assert "<b>" not in Path("runs/report/report.html").read_text()
    assert r"\textless{}b\textgreater{}a\_b\%" in Path("runs/report/report-summary.tex").read_text()
