"""The documents that are shown beside each rule, chosen so that few shards need reading."""

from operator import attrgetter
from typing import NamedTuple

from corpus_cli.stages.looking.names import Place

EXAMPLES = 3  # On each side of a limit.
MAX_QUOTED_SHARDS = 6  # Of each subset.


class Example(NamedTuple):
    distance: float  # From the limit.
    place: Place
    value: float | str


Examples = dict[tuple[str, str], list[Example]]  # By the reason and the side, "passed" or "removed".


def nearest(shards: list[Examples]) -> Examples:
    """On each side, those nearest the limit. The earlier wins a tie."""
    merged: Examples = {}
    for examples in shards:
        for side, its in examples.items():
            merged[side] = sorted(merged.get(side, []) + its, key=attrgetter("distance"))[:EXAMPLES]
    return merged


def from_few_shards(shards: list[Examples]) -> list[Examples]:
    """Take, in turn, the shard that adds the most sides with no example yet, then the one with most of the nearest.

    The nearest documents of a large corpus lie in hundreds of shards, and those of a few are almost as near.
    """
    best = {example.place for side in nearest(shards).values() for example in side}
    sides = [{side for side, its in examples.items() if its} for examples in shards]
    merits = [sum(example.place in best for its in examples.values() for example in its) for examples in shards]
    left, chosen, covered = list(range(len(shards))), list[int](), set[tuple[str, str]]()
    while left and len(chosen) < MAX_QUOTED_SHARDS:
        left.remove(index := max(left, key=lambda index: (len(sides[index] - covered), merits[index])))
        chosen.append(index)
        covered |= sides[index]
    return [shards[index] for index in sorted(chosen)]
