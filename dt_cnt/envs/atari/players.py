"""Scripted players for the built-in data. They read the console's RAM; a model sees only pixels.

A player is called once a step with the RAM and the action last taken, which may have been a random
one, and returns an index into the game's minimal action set.
"""

from collections.abc import Callable, Sequence

Player = Callable[[Sequence[int], int], int]

NOOP, FIRE = 0, 1


def _reflect(position: float, low: int, high: int) -> float:
    """Return where a ball that would fly to `position` ends up after bouncing off two walls."""
    span = high - low
    return high - abs((position - low) % (2 * span) - span)


class Breakout:
    """Serve, then move to where the ball is about to be."""

    RIGHT, LEFT = 2, 3
    LEAD = 2  # steps to look ahead
    TOLERANCE = 7  # pixels of error that are not worth a move
    LAG = 11  # pixels that the paddle will still move because of the previous action
    ball = (0, 0)  # its position at the previous step

    def __call__(self, ram: Sequence[int], last: int) -> int:
        (old_x, old_y), x, y = self.ball, ram[99], ram[101]
        self.ball = x, y
        if y == 0:
            return FIRE
        dx, dy = (x - old_x, y - old_y) if old_y else (0, 0)
        lead = min(self.LEAD, max(176 - y, 0) / dy) if dy > 0 else 0
        paddle = ram[72] + 9 + self.LAG * ((last == self.RIGHT) - (last == self.LEFT))
        gap = _reflect(x + lead * dx, 57, 199) - paddle
        return self.RIGHT if gap > self.TOLERANCE else self.LEFT if gap < -self.TOLERANCE else NOOP


class Pong:
    """Move to where the ball is about to be."""

    UP, DOWN = 2, 3
    LEAD = 3  # steps to look ahead
    TOLERANCE = 9  # pixels of error that are not worth a move
    LAG = 11  # pixels that the paddle will still move because of the previous action
    SPOT = 6  # the point on the paddle that should meet the ball
    ball = (0, 0)  # its position at the previous step

    def __call__(self, ram: Sequence[int], last: int) -> int:
        (old_x, old_y), x, y = self.ball, ram[49], ram[54]
        self.ball = x, y
        aim = float(y or 125)  # y is 0 between rallies
        if y and old_y and x > old_x:
            lead = min(self.LEAD, max(190 - x, 0) / (x - old_x))
            aim = _reflect(y + lead * (y - old_y), 44, 207)
        paddle = ram[51] + self.SPOT + self.LAG * ((last == self.DOWN) - (last == self.UP))
        gap = aim - paddle
        return self.DOWN if gap > self.TOLERANCE else self.UP if gap < -self.TOLERANCE else NOOP


class Qbert:
    """Once on a cube, hop towards the nearest one that still has the round's first colour."""

    HOPS = ((3, 1, 1), (5, 1, 0), (4, -1, -1), (2, -1, 0))  # action, rows down, columns right
    ROW_ADDRESSES = (21, 52, 83, 98, 1, 32)
    ROW_XS = (
        (77,),
        (65, 93),
        (53, 77, 105),
        (41, 65, 93, 117),
        (29, 53, 77, 105, 129),
        (17, 41, 65, 93, 117, 141),
    )
    first_colour = -1  # of the cubes when the round began

    def __call__(self, ram: Sequence[int], last: int) -> int:
        colours = {
            (row, column): ram[address + 2 * column]
            for row, address in enumerate(self.ROW_ADDRESSES)
            for column in range(row + 1)
        }
        if len(set(colours.values())) == 1:
            self.first_colour = colours[0, 0]
        x, (row, off_row) = ram[43], divmod(ram[67] - 25, 28)
        if off_row or not 0 <= row < len(self.ROW_XS):
            return NOOP
        under = [c for c, cube_x in enumerate(self.ROW_XS[row]) if abs(cube_x - x) <= 1]
        if not under:
            return NOOP
        queue, seen = [(row, under[0], NOOP)], {(row, under[0])}
        for r, c, first_hop in queue:
            if first_hop and colours[r, c] == self.first_colour:
                return first_hop
            for action, down, right in self.HOPS:
                cube = r + down, c + right
                if cube in colours and cube not in seen:
                    seen.add(cube)
                    queue.append((*cube, first_hop or action))
        return NOOP


class Seaquest:
    """Always fire. Chase divers, or else enemies, and surface when full or short of oxygen."""

    LANES = (104, 80, 56, 32)  # the submarine's y when it is level with each lane
    SURFACE = 13
    # Actions with FIRE held, by (down, right).
    MOVES = ((15, 10, 14), (12, 1, 11), (17, 13, 16))
    LOW_OXYGEN = 20
    DANGER_X, DANGER_Y = 24, 20  # pixels within which an enemy in another lane is dodged
    LEVEL = 2  # pixels within which two objects count as being at the same depth
    RANGE = 90  # pixels within which the submarine turns to face an enemy at its depth

    def __call__(self, ram: Sequence[int], last: int) -> int:
        x, y, oxygen, held = ram[70], ram[97], ram[102], ram[62]
        if y <= self.SURFACE:
            return self.MOVES[2][1] if oxygen >= 64 else NOOP
        enemies = [
            (enemy_x, lane_y)
            for lane, lane_y in enumerate(self.LANES)
            for place in range(3)
            if ram[36 + lane] & 4 >> place
            and (enemy_x := (ram[30 + lane] + 16 * place) % 256) < 160
        ]
        divers = [(ram[71 + i], lane_y) for i, lane_y in enumerate(self.LANES) if ram[71 + i]]

        def nearest(things: list[tuple[int, int]]) -> tuple[int, int]:
            return min(things, key=lambda at: abs(at[0] - x) + 2 * abs(at[1] - y))

        def towards(gap: int, slack: int) -> int:
            return (gap > slack) - (gap < -slack)

        facing = -1 if ram[86] else 1
        level = [at for at in enemies if abs(at[1] - y) <= self.LEVEL + 3]
        if held == 6 or (held and oxygen < self.LOW_OXYGEN):
            down, right = -1, 0
        elif divers:
            goal = nearest(divers)
            down, right = towards(goal[1] - y, self.LEVEL), towards(goal[0] - x, 3)
        elif enemies:
            down, right = towards(nearest(enemies)[1] - y, self.LEVEL), 0
        else:
            down, right = towards(self.LANES[2] - y, self.LEVEL), towards(76 - x, 8)
        if level and abs(gap := nearest(level)[0] - x - 4) < self.RANGE:
            right = 0 if facing * gap > 0 else towards(gap, 0)
        for enemy_x, lane_y in enemies:
            near = abs(enemy_x - x - 4) < self.DANGER_X
            if near and self.LEVEL + 3 < abs(lane_y - y) < self.DANGER_Y:
                down = towards(y - lane_y, 0)
        return self.MOVES[down + 1][right + 1]


PLAYERS: dict[str, Callable[[], Player]] = {
    player.__name__: player for player in (Breakout, Pong, Qbert, Seaquest)
}
# The probability of a random action in successive episodes. Bad episodes are short, so they recur.
EPSILONS = {
    "Breakout": (0.0, 1.0, 0.05, 0.7, 0.0, 0.4, 0.2, 1.0),
    "Pong": (0.0, 1.0, 0.1, 0.5, 0.0, 0.25),
    "Qbert": (0.0, 1.0, 0.1, 0.7, 0.03, 0.4, 0.2, 1.0),
    "Seaquest": (0.0, 1.0, 0.1, 0.7, 0.0, 0.4, 0.2, 1.0),
}
