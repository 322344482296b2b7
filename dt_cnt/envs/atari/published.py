"""Published Atari figures: target returns, scores, and the scale of human-normalised scores."""

# From Chen et al. 2021, "Decision Transformer" (arXiv 2106.01345).
TARGETS = {"Breakout": 90.0, "Qbert": 2500.0, "Pong": 20.0, "Seaquest": 1450.0}
SCORES = {  # raw, means of three seeds
    "dt": {"Breakout": 76.9, "Qbert": 2215.8, "Pong": 17.1, "Seaquest": 1129.3},
    "bc": {"Breakout": 40.9, "Qbert": 2464.1, "Pong": 9.7, "Seaquest": 968.6},
}
# The usual 57 games' random and human scores with no-op starts, as DeepMind's DQN Zoo lists
# them. The four games above keep the rounding of Chen et al.
RANDOM_AND_HUMAN: dict[str, tuple[float, float]] = {
    "Alien": (227.8, 7127.7),
    "Amidar": (5.8, 1719.5),
    "Assault": (222.4, 742),
    "Asterix": (210, 8503.3),
    "Asteroids": (719.1, 47388.7),
    "Atlantis": (12850, 29028.1),
    "BankHeist": (14.2, 753.1),
    "BattleZone": (2360, 37187.5),
    "BeamRider": (363.9, 16926.5),
    "Berzerk": (123.7, 2630.4),
    "Bowling": (23.1, 160.7),
    "Boxing": (0.1, 12.1),
    "Breakout": (2, 30),
    "Centipede": (2090.9, 12017),
    "ChopperCommand": (811, 7387.8),
    "CrazyClimber": (10780.5, 35829.4),
    "Defender": (2874.5, 18688.9),
    "DemonAttack": (152.1, 1971),
    "DoubleDunk": (-18.6, -16.4),
    "Enduro": (0, 860.5),
    "FishingDerby": (-91.7, -38.7),
    "Freeway": (0, 29.6),
    "Frostbite": (65.2, 4334.7),
    "Gopher": (257.6, 2412.5),
    "Gravitar": (173, 3351.4),
    "Hero": (1027, 30826.4),
    "IceHockey": (-11.2, 0.9),
    "Jamesbond": (29, 302.8),
    "Kangaroo": (52, 3035),
    "Krull": (1598, 2665.5),
    "KungFuMaster": (258.5, 22736.3),
    "MontezumaRevenge": (0, 4753.3),
    "MsPacman": (307.3, 6951.6),
    "NameThisGame": (2292.3, 8049),
    "Phoenix": (761.4, 7242.6),
    "Pitfall": (-229.4, 6463.7),
    "Pong": (-21, 15),
    "PrivateEye": (24.9, 69571.3),
    "Qbert": (164, 13455),
    "Riverraid": (1338.5, 17118),
    "RoadRunner": (11.5, 7845),
    "Robotank": (2.2, 11.9),
    "Seaquest": (68, 42055),
    "Skiing": (-17098.1, -4336.9),
    "Solaris": (1236.3, 12326.7),
    "SpaceInvaders": (148, 1668.7),
    "StarGunner": (664, 10250),
    "Surround": (-10, 6.5),
    "Tennis": (-23.8, -8.3),
    "TimePilot": (3568, 5229.2),
    "Tutankham": (11.4, 167.6),
    "UpNDown": (533.4, 11693.2),
    "Venture": (0, 1187.5),
    "VideoPinball": (16256.9, 17667.9),
    "WizardOfWor": (563.5, 4756.5),
    "YarsRevenge": (3092.9, 54576.9),
    "Zaxxon": (32.5, 9173.3),
}


def human_normalised(game: str, score: float) -> float | None:
    if game not in RANDOM_AND_HUMAN:
        return None
    random, human = RANDOM_AND_HUMAN[game]
    return 100 * (score - random) / (human - random)
