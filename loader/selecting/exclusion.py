"""`exclude=`: blank the named documents in every source that has them."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from loader.selecting.known import Known
from loader.selecting.lists import read_names
from loader.selecting.names import Sources, resolve
from loader.stored.prepared import PreparedSource
from loader.stored.token_array import Records
from loader.stored.workspaces import Prepared


def _warn_of_removed(data: Prepared, wanted: Records, found: Records) -> None:
    """A takedown of a duplicate leaves its text in training, under the name of the copy that was kept."""
    known, removed = Known(data), Records()
    for shard, records in wanted.items():
        if len(records) > len(found.get(shard, ())) and (tokenized := known.tokenized(shard)) is not None:
            for held in tokenized:
                records = records[held.searchsorted(records) == held.searchsorted(records, "right")]
            removed.add(shard, records)
    if count := sum(map(len, removed.values())):
        first = next(f"{shard}:{records[0]}" for shard, records in removed.items())
        warnings.warn(
            f"{count:,} of the names to exclude, such as {first}, were left out before tokenizing. If one is a "
            f"duplicate, the copy that was kept is still served: `corpus show {first}` names it",
            stacklevel=1,
        )


def _lists(given: Any) -> Iterator[tuple[str | None, Any]]:
    """Each file or list of names, with the source that it was given for."""
    for owner, listed in given.items() if isinstance(given, Mapping) else [(None, given)]:
        if isinstance(listed, list | tuple) and listed and all(isinstance(file, os.PathLike) for file in listed):
            yield from ((owner, file) for file in listed)
        else:
            yield owner, () if listed is None else listed


def exclude(given: Any, sources: Sources) -> None:
    """`given` is a file, a list of Paths, a list of names, or a dict of those by source."""
    wanted: dict[str, Records] = defaultdict(Records)
    for owner, listed in _lists(given):
        for name, found in resolve(read_names(listed), sources, owner, "exclude={{{!r}: 'takedown.txt'}}").items():
            for shard, records in found.items():
                wanted[name].add(shard, records)
    for name, its in wanted.items():
        if isinstance(source := sources[name], PreparedSource):
            _warn_of_removed(source.data, its, source.table.view.exclude(its))
        else:
            source.excluded = its
