"""From the names of documents to their records in a loader's sources.

A workspace knows every record of every shard in its manifest, also one that a source does not serve: that of another
subset or split, or one that was removed. A streamed source knows its files, and a Parquet file's rows.
"""

import math
from collections import defaultdict
from collections.abc import Container, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from corpus_cli.core.errors import UsageError, some, suggestion
from corpus_cli.core.settings import require
from loader.selecting.known import Known
from loader.selecting.lists import MAX_SHOWN, Names, shown
from loader.stored.prepared import PreparedSource
from loader.stored.token_array import Records

if TYPE_CHECKING:
    from loader.streamed.source import StreamedSource

Sources = Mapping[str, "PreparedSource | StreamedSource"]
MAX_FOOTERS = 16  # Streamed files whose rows are looked up for a list. Each may cost a request before the first batch.


class _Shard(NamedTuple):
    """A shard as a source knows it. Sources with equal shards share those documents."""

    name: str
    url: str
    records: float  # Their count, which is infinite if it is streamed.


Readers = dict[_Shard, list[str]]  # The sources that have each shard.
Lasts = dict[_Shard, float]  # Each shard's last record.


def _shards(source: "PreparedSource | StreamedSource") -> list[_Shard]:
    if isinstance(source, PreparedSource):
        return [_Shard(shard.name, shard.source, shard.counts.records) for shard in source.data.manifest.shards]
    return [_Shard(name, url, math.inf) for name, url in source.urls.items()]


def _meanings(typed: Container[str], sources: Sources, asked: Container[str]) -> dict[str, Readers]:
    """For each SHARD as typed: the shards that it may mean in the sources asked, and all the sources that have each."""
    shards = {name: _shards(source) for name, source in sources.items()}
    counted = {shard[:2]: shard for its in shards.values() for shard in its if shard.records < math.inf}
    meanings: dict[str, Readers] = defaultdict(dict)
    readers: Readers = defaultdict(list)
    for name, its in shards.items():
        for place, shard in enumerate(its):
            # As for the commands, SHARD is a shard's name, its source, or its place in a workspace from 0.
            keys = [shard.name, shard.url, str(place)]
            if shard.records == math.inf:
                shard, keys = counted.get(shard[:2], shard), keys[:2]
            readers[shard].append(name)
            for key in keys if name in asked else ():
                if key in typed:
                    meanings[key][shard] = readers[shard]
    return meanings


class _Ends:
    """Finds where shards end, and reads no more for that than the names call for."""

    def __init__(self, sources: Sources) -> None:
        self._sources, self._footers = sources, 0
        self._known = {name: Known(its.data) for name, its in sources.items() if isinstance(its, PreparedSource)}

    def last_record(self, shard: _Shard, readers: list[str], highest: int) -> float:
        """The shard's last record, or any bound that gives the same answer for records up to `highest`, or infinity."""
        if known := next((self._known[name] for name in readers if name in self._known), None):
            return known.last_record(shard.name) if highest > shard.records else shard.records
        source, self._footers = self._sources[readers[0]], self._footers + 1
        assert not isinstance(source, PreparedSource)
        return (self._footers <= MAX_FOOTERS and source.parquet_rows(shard.name)) or math.inf


def _refusal(
    names: Names, typed: str, index: int, lasts: Lasts, meant: Readers, asked: Sources, way_out: str
) -> UsageError:
    """Why the name at this index among those of a SHARD is in no shard, or in several."""
    record, line = names.by_shard[typed][2 * index : 2 * index + 2]
    name = shown(f"{typed}:{record}")
    if not meant:
        known = {shard.name for source in asked.values() for shard in _shards(source)}
        problem = f"{name} is unknown, as there is no shard {shown(typed)} in {some(map(repr, asked))}"
        return names.refusal(line, problem, suggestion(typed[:MAX_SHOWN], known))
    holders = {shard: readers[0] for shard, readers in meant.items() if 1 <= record <= lasts[shard]}
    if len(set(holders.values())) > 1:
        problem = f"{name} names different documents in the sources {some(map(repr, holders.values()))}"
        return names.refusal(line, problem, f"say which is meant, as in {way_out.format(min(holders.values()))}")
    if holders:
        return names.refusal(line, f"{name} fits several shards", f"choose from {some(s.name for s in holders)}")
    fix = "its records are numbered from 1" + f" to {max(lasts.values()):,}" * (max(lasts.values()) < math.inf)
    return names.refusal(line, f"{name} is unknown, as {shown(typed)} has no such record", fix)


def resolve(names: Names, sources: Sources, source: str | None, way_out: str) -> dict[str, Records]:
    """For each source, the records that these names mean. A name that is unknown or ambiguous is refused.

    With `source`, they are names as that source has them. `way_out` shows how to give one, at its {}.
    """
    if source is not None and source not in sources:
        raise UsageError(f"there is no source {source!r}", suggestion(str(source), sources))
    asked = sources if source is None else {source: sources[source]}
    meanings, found = _meanings(names.by_shard, sources, asked), {name: Records() for name in sources}
    ends = _Ends(sources)
    for typed, pairs in names.by_shard.items():
        records, meant, lasts = np.array(pairs)[::2], meanings[typed], Lasts()
        fits = np.zeros_like(records)
        for shard, readers in meant.items():
            lasts[shard] = ends.last_record(shard, readers, int(records.max()))
            fits += (are_in := (records >= 1) & (records <= lasts[shard]))
            for name in readers:
                found[name].add(shard.name, records[are_in])
        if len(wrong := np.flatnonzero(fits != 1)):
            raise _refusal(names, typed, wrong[0], lasts, meant, asked, way_out)
    return {name: records for name, records in found.items() if records}


def locate(document: str, sources: Sources, source: str | None = None) -> dict[str, Records]:
    """The sources that know one document, and its record in each. `TokenArray.places_of` finds its ids."""
    names = Names([document])
    require(names.by_shard, f"{document!r} is not a document's name; write SHARD:RECORD, as `corpus find` does")
    found = resolve(names, sources, source, "source={!r}")
    return found if source is None else {source: found[source]}
