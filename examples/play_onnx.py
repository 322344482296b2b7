"""Roll out an exported policy with onnxruntime. This needs neither torch nor dt_cnt."""

import json
from typing import Any

import numpy as np
import onnxruntime

TYPES = {"float": np.float32, "double": np.float64, "int64": np.int64, "uint8": np.uint8}


def play(path: str, env: Any, target: float, seed: int = 0) -> float:
    session, rng = onnxruntime.InferenceSession(path), np.random.default_rng(seed)
    inputs = {i.name: np.zeros(i.shape, TYPES[i.type[7:-1]]) for i in session.get_inputs()}
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["dt_cnt"])
    pasts = [name for name in inputs if name.startswith("past/")]  # all zero at an episode's start
    inputs["target"][...] = target
    inputs["observation"][...], _ = env.reset(seed=seed)
    score, terminated, truncated = 0.0, False, False
    while not (terminated or truncated):
        if "noise" in inputs:  # for a policy that draws continuous actions
            inputs["noise"][...] = rng.normal(size=inputs["noise"].shape)
        action, *state = session.run(None, inputs)
        if session.get_outputs()[0].name == "probabilities":
            index = rng.choice(len(action), p=action / action.sum())
            action = metadata.get("first_action", 0) + index
        inputs["observation"][...], reward, terminated, truncated, _ = env.step(action)
        inputs["reward"][...], inputs["last_action"][...] = reward, action
        inputs |= dict(zip(pasts, state, strict=True))
        score += reward
    return score
