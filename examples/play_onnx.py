"""Play an exported policy with onnxruntime, and no torch."""

import json
from typing import Any

import numpy as np
import onnxruntime

TYPES = {"float": np.float32, "double": np.float64, "int64": np.int64, "uint8": np.uint8}


def play(path: str, env: Any, target: float, seed: int = 0) -> float:
    session, rng = onnxruntime.InferenceSession(path), np.random.default_rng(seed)
    given = {i.name: np.zeros(i.shape, TYPES[i.type[7:-1]]) for i in session.get_inputs()}
    about = json.loads(session.get_modelmeta().custom_metadata_map["dt_cnt"])
    pasts = [name for name in given if name.startswith("past/")]  # zeros start a game
    given["target"][...] = target
    given["observation"][...], _ = env.reset(seed=seed)
    score, over, cut = 0.0, False, False
    while not (over or cut):
        if "noise" in given:  # for a policy that draws continuous actions
            given["noise"][...] = rng.normal(size=given["noise"].shape)
        action, *state = session.run(None, given)
        if session.get_outputs()[0].name == "probabilities":
            action = about.get("first_action", 0) + rng.choice(len(action), p=action / action.sum())
        given["observation"][...], reward, over, cut, _ = env.step(action)
        given["reward"][...], given["last_action"][...] = reward, action
        given |= dict(zip(pasts, state, strict=True))
        score += reward
    return score
