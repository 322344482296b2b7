"""Make a store of Diffusion Policy's Push-T data, observed as gym-pusht's keypoints.

The Zarr file has nine keypoints on the block, but the simulator reports eight different ones. This
script computes the simulator's keypoints from the block's position and angle.

python examples/pusht_keypoints.py pusht_cchi_v7_replay.zarr data/pusht.h5
"""

import subprocess
import sys
import tempfile

import gymnasium
import numpy as np

import dt_cnt

ENV = "gym_pusht:gym_pusht/PushT-v0"


def convert(source: str, out: str) -> None:
    env = gymnasium.make(ENV, obs_type="environment_state_agent_pos")
    env.reset(seed=0)
    shapes = env.get_wrapper_attr("_block_shapes")
    corners = np.array([complex(*point) for shape in shapes for point in shape.get_vertices()])

    def observed(states: np.ndarray) -> dict[str, np.ndarray]:
        x, y, angle = states[:, 2:].astype(float).T[..., None]
        points = x + 1j * y + corners * np.exp(1j * angle)
        return {"agent_pos": states[:, :2].astype(float), "environment_state": points.view(float)}

    with tempfile.TemporaryDirectory() as folder:
        command = "prepare-data", "import", source, "--columns", "observation=state"
        subprocess.run(
            [sys.executable, "-m", "dt_cnt", *command, f"--out={folder}/a.h5"], check=True
        )
        demos = dt_cnt.open_store(f"{folder}/a.h5")
        episodes = [(observed(demo.observations), demo.actions) for demo in demos]
    print(dt_cnt.write_store(out, episodes, env=env))


if __name__ == "__main__":
    convert(*sys.argv[1:])
