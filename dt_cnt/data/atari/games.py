"""Game names and action counts, known without importing the emulator."""

import re
from pathlib import Path

from dt_cnt.errors import UserError, suggestion

# ALE's single-player games, by the size of their minimal action set.
_GAMES_BY_ACTIONS = {
    3: "Backgammon Freeway Skiing",
    4: "Atlantis Atlantis2 Blackjack Breakout Casino Kaboom",
    5: "Frogger Pacman Surround Tetris VideoCheckers",
    6: """AirRaid BasicMath Bowling Carnival DemonAttack Galaxian KingKong NameThisGame Pong Pooyan
        Qbert SirLancelot SpaceInvaders UpNDown""",
    7: "Assault",
    8: "Gopher Phoenix Tutankham",
    9: "Asterix BeamRider CrazyClimber Enduro Koolaid LostLuggage MsPacman VideoPinball",
    10: "Amidar MrDo Othello TicTacToe3D TimePilot VideoChess WizardOfWor",
    12: "Turmoil",
    14: "Asteroids KeystoneKapers KungFuMaster",
    16: "JourneyEscape",
    18: """Adventure Alien BankHeist BattleZone Berzerk Boxing Centipede ChopperCommand Crossbow
        Darkchambers Defender DonkeyKong DoubleDunk Earthworld ElevatorAction Entombed Et
        FishingDerby FlagCapture Frostbite Gravitar Hangman HauntedHouse Hero HumanCannonball
        IceHockey Jamesbond Kangaroo Klax Krull LaserGates MarioBros MiniatureGolf MontezumaRevenge
        Pitfall Pitfall2 PrivateEye Riverraid RoadRunner Robotank Seaquest Solaris SpaceWar
        StarGunner Superman Tennis Trondead Venture VideoCube WordZapper YarsRevenge Zaxxon""",
}
NUM_ACTIONS = {game: n for n, games in _GAMES_BY_ACTIONS.items() for game in games.split()}
_BY_LETTERS = {game.lower(): game for game in NUM_ACTIONS}


def _letters(name: str) -> str:
    bare = re.sub(r"^ale/|(noframeskip|deterministic)?-v\d+$", "", name.strip().lower())
    return re.sub(r"[^a-z0-9]", "", bare)


def recognise_game(name: str) -> str | None:
    """Return the game that `breakout`, `ALE/Breakout-v5` and the like stand for, if any."""
    return _BY_LETTERS.get(_letters(name))


def canonical_game(name: str) -> str:
    """Like `recognise_game`, but raise an error if the name is not a known game."""
    game = recognise_game(name)
    if game is None:
        advice = suggestion(_letters(name), NUM_ACTIONS) or " Name an ALE game, such as Breakout."
        raise UserError(f"Unknown game {name!r}.{advice}")
    return game


def game_in_path(folder: Path, levels: int = 3) -> str | None:
    """Return the game that the folder, or one of its nearest parents, is named after."""
    names = folder.absolute().parts[: -levels - 1 : -1]
    return next(filter(None, map(recognise_game, names)), None)


def rom_id(game: str) -> str:
    """Return ALE's name for a game's ROM: MsPacman gives ms_pacman."""
    return re.sub(r"(?<!^)(?=[A-Z]|(?<=Toe)3)", "_", game).lower().replace("3_d", "3d")
