"""Run folders with scores that a test chooses."""

import csv
from pathlib import Path

from dt_cnt.data.atari.emulation import Emulation
from dt_cnt.envs.atari.settings import AtariSettings
from dt_cnt.runs import Run
from dt_cnt.training.resolver import apply_preset


def evaluation(scores, protocol="data", update=100, **emulator):
    return {
        "update": update,
        "protocol": protocol,
        "emulator": Emulation(**emulator).model_dump(),
        "target_unit": "raw",
        **dict.fromkeys(("temperature", "sample_steps", "execute")),
        "scored_by": "sum",
        "seeds": [0, 1],
        "targets": [{"target_return": target, "mean": mean} for target, mean in scores.items()],
    }


def fake(name, score, seed=0, game="Breakout", source="scripted", data="aa", played=None, **chosen):
    run = Run(Path("study", name))
    user = AtariSettings.normalise(chosen | {"seed": seed, "game": game})
    resolved, _ = apply_preset(AtariSettings, "quick", user)
    about = {"task": "atari", "custom_model": False, "updates": 100}
    about["chosen"] = list(AtariSettings.normalise(chosen))
    about |= {"data": {"fingerprint": data + game, "source": source}}
    run.write(run.config, about | {"settings": resolved.model_dump(mode="json")})
    for update in (20, 50):
        run.log({"update": update, "heldout_loss": 1 / update, "score@90": 10**6})
    if score is not None:
        run.write(run.result, evaluation({90: score, 2: 10**5}, **played or {}))
    return run


def table(name):
    with Path(f"runs/report/report-{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))
