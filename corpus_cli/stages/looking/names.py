"""From what a user typed to a document: SHARD:RECORD, a path, or a URL."""

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

from corpus_cli.core.errors import CorpusError, UsageError, some, suggestion
from corpus_cli.core.folders.shards import documents_at
from corpus_cli.core.manifest import RawShard
from corpus_cli.core.net.urls import public
from corpus_cli.core.shards import Shard
from corpus_cli.core.tasks import SERIAL, Executor, Progress, silent, ticker

MAX_DIGITS = 18  # Of a record's number, so that it fits an int64.
MAX_SHOWN = 300  # Characters of a name in an error.
Matches = dict[str, list[tuple[str, int]]]  # For a path or URL, the shard's name and the record of each document.


class Place(NamedTuple):
    shard: RawShard
    record: int

    def __str__(self) -> str:
        return f"{self.shard.name}:{self.record}"


def no_record(shard: Shard, record: int) -> CorpusError:
    return CorpusError(f"{shard.raw.name} has no record {record}", "records are numbered by line or row, from 1")


def _split(name: str) -> tuple[str, int] | None:
    shard, _, record = name.rpartition(":")
    return (shard, int(record)) if shard and record.isdecimal() and len(record) <= MAX_DIGITS else None


def _holders(column: str, wanted: set[str], shard: Shard) -> list[tuple[str, int]]:
    """The value and record of each document whose `url` or `path` is wanted. Stored measures spare reading it."""
    import pyarrow as pa

    from corpus_cli.core.query import view
    from corpus_cli.core.query.hosts import url_of
    from corpus_cli.stages.looking.selection import check_measures

    found: list[tuple[str, int]] = []
    if shard.measures:
        check_measures(shard)
        for table in view.tables(shard, pa.schema({column: pa.string()})):
            found += [pair for pair in zip(table[column].to_pylist(), table["record"].to_pylist()) if pair[0] in wanted]
        return found
    for index, batch in enumerate(shard.unjudged().documents(whole=True)):
        values = [url_of(fields) if column == "url" else fields.get(column) for fields in batch.fields or ()]
        if column == "path" and not index and not any(values):
            break  # Any typing error passes for a path, and should not cost a reading of the corpus.
        found += [(value, n) for value, n in zip(values, batch.numbers) if isinstance(value, str) and value in wanted]
    if found:
        shard.check()
    return found


def _matches(shards: list[Shard], names: list[str], executor: Executor, progress: Progress) -> Matches:
    urls = {name for name in names if "://" in name}
    paths = set(names) - urls
    matches: Matches = defaultdict(list, documents_at(shards, paths) if paths else {})
    for column, wanted in (("url", urls), ("path", paths - matches.keys())):
        if wanted:
            tick = ticker(progress, "look up", sum(shard.raw.raw_bytes for shard in shards))
            for shard, pairs in zip(shards, executor.map(partial(_holders, column, wanted), shards, tick)):
                for value, record in pairs:
                    matches[value].append((shard.raw.name, record))
    return matches


def _shown(name: str) -> str:
    return repr((public(name) if "://" in name else name)[:MAX_SHOWN])


def _unknown(name: str, shards: list[Shard]) -> CorpusError:
    if "://" in name:
        return CorpusError(f"no document has the URL {_shown(name)}", "search with `corpus find --where`")
    if parts := _split(name):
        return CorpusError(f"there is no shard {_shown(parts[0])}", suggestion(parts[0], (s.raw.name for s in shards)))
    fix = f"write SHARD:RECORD, as in {shards[0].raw.name}:1, or a document's path or URL"
    return UsageError(f"{_shown(name)} is not a document", fix)


def locate_all(
    shards: list[Shard], names: Iterable[str], executor: Executor = SERIAL, progress: Progress = silent
) -> dict[str, set[int]]:
    """The records that these names mean, by the name of their shard. Whether each is a document is left open.

    In SHARD:RECORD, SHARD is a shard's name, its source, or its place in the list from 0.
    """
    known = {str(index): shard.raw.name for index, shard in enumerate(shards)}
    known |= {key: shard.raw.name for shard in shards for key in (shard.raw.source, shard.raw.name)}
    records, others = defaultdict(set), []
    for name in names:
        if (parts := _split(name)) and parts[0] in known:
            records[known[parts[0]]].add(parts[1])
        else:
            others.append(name)
    matches = _matches(shards, others, executor, progress)
    for name in others:
        if not (found := matches.get(name)):
            raise _unknown(name, shards)
        if len(found) > 1:
            which = some((f"{shard}:{record}" for shard, record in found), 20)
            raise CorpusError(f"{_shown(name)} names {len(found):,} documents", f"choose from {which}")
        records[found[0][0]].add(found[0][1])
    return dict(records)


def locate(shards: list[Shard], name: str, executor: Executor = SERIAL) -> tuple[Shard, int]:
    [(found, [record])] = locate_all(shards, [name], executor).items()
    return next(shard for shard in shards if shard.raw.name == found), record
