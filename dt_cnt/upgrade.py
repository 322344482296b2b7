"""What each format version changed, and the step that brings older files up to it.

Everything that is read from a stored file passes through here first, so no other code knows an old
format. When a new default changes what runs do, a step gives older runs the value that they had.
"""

import hashlib
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from dt_cnt.errors import UserError

FORMAT_VERSION = 10
UNVERSIONED_MINARI_EXPORT = 2  # the format of an export that names none
Content = dict[str, Any]
Kind = Literal["config", "card", "checkpoint", "store", "result"]
RL = "atari", "gym"


def _add_settings(kind: Kind, content: Content, tasks: tuple[str, ...], **added: Content) -> None:
    """Give the runs and model cards of these tasks the settings that they lack, by section."""
    if kind in ("config", "card") and content.get("task", "atari") in tasks:
        sections = content["settings"] if kind == "config" else content
        for name, values in added.items():
            if kind == "config" or name in sections:
                sections[name] = values | sections.get(name, {})


def _add_to_reports(kind: Kind, content: Content, marker: str, **added: Any) -> None:
    """Add keys to the reports of rollouts or of estimates, which `marker` tells apart."""
    for report in content.get("estimates") or [content] if kind == "result" else ():
        if marker in report:
            report |= added | report


def _has_streamed_images(kind: Kind, content: Content) -> bool:
    return kind == "config" and content["settings"].get("task") in ("imagenet", "folder")


def _to_2(kind: Kind, content: Content) -> None:
    """Version 2 added CNT's settings, checksums of models, and hashes of the images' content."""
    cnt = {"beta_min": 0.2, "beta_max": 20.0, "level_power": 1.0, "anneal": 0.0, "hint_share": 1.0}
    cnt_reading = {"coding": "signed", "gate": False, "norms": "all"}
    _add_settings(kind, content, (*RL, "vision"), cnt=cnt | cnt_reading, train={"bf16": False})
    _add_settings(kind, content, ("vision",), data={"label_noise": 0.0})
    if kind == "config":  # the settings that the user chose were not recorded
        content.setdefault("chosen", ["cnt.method", "train.seed"])
    if _has_streamed_images(kind, content):  # only their names were hashed, so add their path
        data = content["data"]
        known_by = f"{data['fingerprint']} {content['settings']['data']['path']}"
        data |= {"fingerprint": hashlib.sha256(known_by.encode()).hexdigest(), "unchecked": True}


def _to_3(kind: Kind, content: Content) -> None:
    """Version 3 added plugins, CQL and Gymnasium tasks."""
    _add_to_reports(kind, content, "targets", temperature=None, sample_steps=None)
    if kind == "config" and "frames" in (data := content["settings"].get("data", {})):
        data["kept_in"] = data.pop("frames")
    _add_settings(
        kind,
        content,
        RL,
        data={"recording": 1},
        model={"activation": "gelu", "tokens": "atari", "squash": False, "gaussian": False},
        optim={"name": "adamw", "eps": 1e-8},
        eval={"epsilon": 0.0, "sample_steps": 1},
    )


def _to_4(kind: Kind, content: Content) -> None:
    """Version 4 lets a line of results say `diverged`. Older files need no change."""


def _to_5(kind: Kind, content: Content) -> None:
    """Version 5 added frames that are normalised by pixel, and `model.clock`."""
    _add_settings(kind, content, RL, model={"clock": "table"})


def _card_to_6(card: Content) -> None:
    names = "game", "protocol", "rewards_clipped", "env", "env_spaces", "references"
    old = {name: card.pop(name, None) for name in names}
    if old["game"]:
        card["environment"] = {name: old[name] for name in names[:3]}
    else:
        card["environment"] = {"env": old["env"], "spaces": old["env_spaces"]}
        card["environment"]["references"] = old["references"]
    cql = card.pop("cql", {})
    card["algorithm"] = cql if card["model"].get("policy") == "cql" else {}


def _to_6(kind: Kind, content: Content) -> None:
    """Version 6 added wrappers, final observations, action chunks, logs and several optimisers."""
    _add_to_reports(kind, content, "targets", execute=None, scored_by="sum")
    _add_settings(kind, content, ("gym",), model={"units": "bounds"})
    plain = {"chunk": 1, "guess": False, "input_noise": 0.0, "fourier": 0}
    _add_settings(kind, content, RL, data={"stretch": False}, model=plain)
    if kind == "card" and content.get("task", "atari") in RL:
        _card_to_6(content)
    elif kind == "checkpoint":
        state = content["state"]
        content["optimisers"] = {"model": content.pop("optimiser")}
        state["sums"] = {"loss": state.pop("loss_sum")}
        state["counts"] = {"loss": state["update"] - state["reported"]}
    elif kind == "config":
        content["code_unchecked"] = True  # it was fingerprinted in another way
        method = content["settings"].get("cnt", {}).get("method", "baseline")
        given = ["env"] * (content.get("task") == "gym") + ["cnt.method"] * (method != "baseline")
        content.setdefault("given", given)
        if _has_streamed_images(kind, content):
            data = content["data"]
            if max(data["train"], data["test"]) > 50_000:  # then only a sample was hashed
                data["unchecked"] = True
    elif kind == "store" and content.get("env"):
        pattern = re.compile(r"it was recorded through (.+), which play leaves out")
        notes = {note: pattern.fullmatch(note) for note in content.get("notes", ())}
        content["notes"] = [note for note, wrapper in notes.items() if not wrapper]
        named = [{"name": wrapper[1]} for wrapper in notes.values() if wrapper]
        content["env"].setdefault("wrappers", named)


def _add_to_critic(kind: Kind, content: Content, **added: Any) -> None:
    if kind in ("config", "card"):
        sections = content["settings"] if kind == "config" else content
        if sections.get("model", {}).get("policy") == "critic":
            critic = sections["critic" if kind == "config" else "algorithm"]
            critic |= {"layers": sections["model"]["layers"]} | added | critic


def _to_7(kind: Kind, content: Content) -> None:
    """Version 7 added several of the actor-critic's settings, and estimates as results."""
    derived = {"reach": 0.5, "chunk_change": 0.4, "shortest_chunk": 1}
    _add_to_critic(kind, content, pessimism=0.0, caution=1.0, **derived)


def _to_8(kind: Kind, content: Content) -> None:
    """Version 8 changed how the actor-critic infers its discount and its cloning weight."""
    _add_to_critic(kind, content, most_targets=10**9, short_power=2.0)


def _to_9(kind: Kind, content: Content) -> None:
    """Version 9 infers from the data how much of a chunk is carried out. It used to be half."""
    _add_to_reports(kind, content, "estimate", simulator=1)
    if kind == "config" and content.get("task") in RL:
        model, evaluation = (content["settings"][name] for name in ("model", "eval"))
        if model["chunk"] > 1 and model.get("policy") != "critic":
            evaluation["execute"] = evaluation.get("execute") or math.ceil(model["chunk"] / 2)


def _name_chunked_policy(model: Content) -> None:
    """Any one of these settings made `dt` and `bc` predict chunks."""
    uses_mlp = model.get("name") == "mlp"
    chunked = model["chunk"] > 1 or uses_mlp or model["guess"] or model["input_noise"] > 0
    if chunked and (policy := model.setdefault("policy", "dt")) in ("dt", "bc"):
        model["policy"] = f"chunked-{policy}"


def _rename_critic_settings(kind: Kind, content: Content) -> None:
    new = {"cloning": "bc_weight", "caution": "q_aggregation", "pessimism": "ood_weight"}
    sections = content["settings"] if kind == "config" else content
    if sections["model"].get("policy") == "critic":
        name = "critic" if kind == "config" else "algorithm"
        sections[name] = {new.get(key, key): value for key, value in sections[name].items()}
    dotted = {f"critic.{old}": f"critic.{new[old]}" for old in new}
    for keys in ("chosen", "given") if kind == "config" else ():
        content[keys] = [dotted.get(key, key) for key in content[keys]]


def _to_10(kind: Kind, content: Content) -> None:
    """Version 10 added the roles of the data's columns, missing values and normalised rewards.

    It names the chunked algorithms, and limits a critic's chunk to the data's reaction time. On
    logs, it allows only the logged actions, and the default target is not the best return. For
    vision, it added the authors' network and FastNet's recipe. Three critic settings are renamed.
    """
    if kind in ("config", "card") and content.get("task", "atari") in RL:
        _name_chunked_policy((content["settings"] if kind == "config" else content)["model"])
        _rename_critic_settings(kind, content)
    _add_settings(kind, content, RL, data={"normalise_rewards": False})
    _add_settings(kind, content, RL, eval={"expected_target": False})
    _add_to_critic(kind, content, reacts=False)
    if kind == "checkpoint" and "blocks" in content["task"]:  # the collector's
        content["task"].setdefault("lives_lost", [])
    if kind == "store" and (origin := content.get("origin", {})).get("format") == "collect":
        flags = dict.fromkeys(("overlap", "dueling", "huber", "terminal_on_life_loss"), False)
        plain_dqn = flags | {"encoder": "convolutions", "final_lr": 1.0}
        origin["settings"] = plain_dqn | origin.get("settings", {})
    if kind == "config" and content.get("task") == "gym" and not content["settings"].get("env"):
        _add_settings(kind, content, ("gym",), data={"unlogged_actions": True})
    _add_settings(
        kind,
        content,
        ("vision",),
        data={"alternate_flips": False, "pad_min_epochs": 0.0, "label_smoothing": 0.0},
        model={"head": "linear", "hint_at_head": False, "fast_dropout": False},
        optim={"nesterov": False, "conditional_gamma_to_one": False, "max_warmup_epochs": None},
        eval={"mirror": False},
    )


STEPS: dict[int, Callable[[Kind, Content], None]] = {
    2: _to_2,
    3: _to_3,
    4: _to_4,
    5: _to_5,
    6: _to_6,
    7: _to_7,
    8: _to_8,
    9: _to_9,
    10: _to_10,
}


def has_checksum(version: int) -> bool:
    """Say whether a model file of this version has a checksum."""
    return version > 1


def check_version(where: Path | str, found: object, newest: int = FORMAT_VERSION) -> int:
    """Refuse a file whose format this release does not know."""
    if not isinstance(found, int) or found < 1:
        raise UserError(f"{where} has no format version, so dt-cnt did not write it.")
    if found > newest:
        raise UserError(
            f"{where} has format version {found}, and this release reads up to {newest}. "
            "Upgrade dt-cnt."
        )
    return found


def upgraded(kind: Kind, content: Content, version: object, where: Path | str) -> Content:
    """Convert what was read from a file to the current format, in place."""
    try:
        for later in range(check_version(where, version) + 1, FORMAT_VERSION + 1):
            STEPS[later](kind, content)
    except (LookupError, TypeError, AttributeError):
        raise UserError(f"{where} is damaged: it is not as format {version} has it.") from None
    return content
