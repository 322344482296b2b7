from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dt_cnt.data.episode import Episode
from dt_cnt.data.sampler import sample
from dt_cnt.data.source import Entry, Shard


def parts_of(lengths, listed=None):
    """Episode i of part p has origin 1000 p + i."""

    def part(p):
        def entries():
            for i, n in enumerate(lengths[p]):
                if listed is not None:
                    listed.append((p, i))
                frames, zeros = np.zeros((n, 84, 84), np.uint8), np.zeros(n, int)
                episode = Episode(frames, zeros, zeros, True, 1000 * p + i)
                yield Entry(n, lambda episode=episode: [episode])

        return Shard(Path(str(p)), entries)

    return [part(p) for p in range(len(lengths))]


def origins(lengths, *arguments, **options):
    return [e.origin for e in sample(parts_of(lengths), "Pong", *arguments, **options)]


@given(
    st.lists(st.lists(st.integers(1, 9), max_size=8), min_size=1, max_size=6),
    st.integers(1, 150),
    st.integers(0, 2),
)
def test_enough_whole_episodes_none_twice_and_less_than_one_too_many(lengths, wanted, seed):
    episodes = list(sample(parts_of(lengths), "Pong", wanted, seed))
    steps = sum(map(len, episodes))
    assert len({e.origin for e in episodes}) == len(episodes)
    assert min(wanted, sum(map(sum, lengths))) <= steps < wanted + 9


def test_the_first_episodes_of_every_part_and_nothing_further_is_read():
    listed = []
    episodes = list(sample(parts_of([[5] * 100] * 50, listed), "Pong", 500))
    assert [e.origin for e in episodes] == [1000 * p + i for p in range(50) for i in range(2)]
    assert len(listed) == 100


def test_a_small_sample_still_spans_novice_to_trained():
    assert origins([[100] * 3] * 50, 500) == [0, 10_000, 20_000, 30_000, 40_000]


def test_a_seed_picks_other_episodes_repeatably_and_uniform_reaches_the_end():
    lengths = [[5] * 200] * 4
    assert origins(lengths, 40, 1) == origins(lengths, 40, 1) != origins(lengths, 40, 2)
    assert max(o % 1000 for o in origins(lengths, 40, 1)) < 20
    assert max(o % 1000 for o in origins(lengths, 200, uniform=True)) > 150
