"""`dt-cnt export-policy --to hub`: a folder with the weights, a model card and a film."""

import json
from pathlib import Path
from typing import Any

import torch

from dt_cnt import hub
from dt_cnt.agent import Agent, Card, load_agent
from dt_cnt.engine import checkpoints
from dt_cnt.errors import UserError
from dt_cnt.evaluation import rollout, video
from dt_cnt.evaluation.eval_config import env_overrides, eval_config_for
from dt_cnt.files import atomic_folder
from dt_cnt.progress import say
from dt_cnt.runs import Run, model_file, run_of
from dt_cnt.sharing import model_card, private
from dt_cnt.studies import results
from dt_cnt.studies.results import Entry

FILM = "replay.mp4"  # the Hub shows a film of this name beside an RL model's card
EPISODES = 10  # for a run that skipped evaluation


def _entry(model: Path, update: int) -> Entry | None:
    """Return the public record of the run whose final model this is, if there is one."""
    entry = results.read_folder(run) if (run := run_of(model)) else {}
    if (entry.get("result") or {}).get("update") != update:
        say("This is not the final model in a finished run's folder, so its card has no command.")
        return None
    return private.public_entry(entry)


def _play(agent: Agent, episodes: int, env: str | None, film: Path) -> dict[str, Any]:
    """Evaluate as the run did, and film the first episode if the environment can be drawn."""
    s = agent.card.eval
    config = eval_config_for(agent.card, env_overrides(s.protocol, max_steps=s.max_steps, env=env))
    seeds = range(s.first_seed, s.first_seed + episodes)
    report, recorded = rollout.roll_out(agent, config, seeds, s.targets)
    say(rollout.format_report(report))
    try:
        video.check_rendering(config)
    except UserError as error:
        say(f"There will be no film, because {str(error).removeprefix('--video: ')}")
    else:
        video.write_video(film, config, recorded)
    return report


def publish(
    run: str | Path,
    out: Path,
    *,
    push: str | None,
    public: bool,
    seeds: int | None,
    env: str | None,
    **loading: Any,
) -> str | None:
    """Write the folder. With `push`, upload it and return its address. If that fails, no folder is
    left, so that the same command can be repeated. `loading` has the keywords of `load_agent`."""
    repo, revision = hub.parse(push) if push is not None else ("USER/NAME", None)
    if revision:
        raise UserError("--push takes USER/NAME with no @REVISION. It commits to the main branch.")
    with atomic_folder(out) as folder:
        agent = load_agent(run, torch.device("cpu"), **loading)
        card, entry = agent.card, _entry(model_file(run, loading["update"]), agent.card.update)
        metadata = private.public_card(card)
        checkpoints.save_model(Run(folder).model, agent.model, metadata)
        if entry:
            (folder / results.NAME).write_text(json.dumps(entry) + "\n", encoding="utf-8")

        report, episodes = None, (card.eval.episodes or EPISODES) if seeds is None else seeds
        if episodes and (env or not card.environment.why_unavailable):
            report = _play(agent, episodes, env, folder / FILM)
        film = FILM if (folder / FILM).exists() else None
        text = model_card.render(Card.model_validate(metadata), entry, report, film, repo)
        (folder / "README.md").write_text(text, encoding="utf-8")
        return hub.upload(folder, repo, public, (FILM, results.NAME)) if push else None
