"""Figures from Chen et al. 2021, "Decision Transformer" (arXiv 2106.01345)."""

TARGETS = {"Breakout": 90.0, "Qbert": 2500.0, "Pong": 20.0, "Seaquest": 1450.0}
SCORES = {  # raw, means of three seeds
    "dt": {"Breakout": 76.9, "Qbert": 2215.8, "Pong": 17.1, "Seaquest": 1129.3},
    "bc": {"Breakout": 40.9, "Qbert": 2464.1, "Pong": 9.7, "Seaquest": 968.6},
}
RANDOM_AND_HUMAN = {
    "Breakout": (2, 30),
    "Qbert": (164, 13_455),
    "Pong": (-21, 15),
    "Seaquest": (68, 42_055),
}


def human_normalised(game: str, score: float) -> float | None:
    if game not in RANDOM_AND_HUMAN:
        return None
    random, human = RANDOM_AND_HUMAN[game]
    return 100 * (score - random) / (human - random)
