"""Work on all the shards of a folder together: its limit on bad records, and finding a document by its path."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.folders import contents, packs
from corpus_cli.core.manifest import Counts
from corpus_cli.core.origin import SHARD
from corpus_cli.core.settings import DEFAULT_SUBSET
from corpus_cli.core.shards import Shard
from corpus_cli.core.text.documents import MAX_EXAMPLES
from corpus_cli.core.text.records import Request


def _examples(shards: Iterable[Shard]) -> list[str]:
    examples: list[str] = []
    for shard in shards:
        path = shard.raw.origin.path if shard.raw.origin else ""

        def skipped(_: int, reason: str, path: str = path) -> None:
            if reason != "blank":
                examples.append(f"{reason} in {path!r}" if path else reason)

        for _ in shard.original().documents(skipped=skipped):
            if len(examples) >= MAX_EXAMPLES:
                break
        if len(examples) >= MAX_EXAMPLES:
            break
    return examples[:MAX_EXAMPLES]


def check_folders(shards: Sequence[Shard], counts: Sequence[Counts]) -> None:
    """Hold each folder to the limit on bad records. The reader holds every other shard to it."""
    groups: dict[tuple[str, str], list[tuple[Shard, Counts]]] = defaultdict(list)
    for shard, its in zip(shards, counts):
        origin = shard.raw.origin
        folder = origin.folder if origin and origin.shares_limit else shard.raw.source
        groups[shard.raw.subset, folder].append((shard, its))
    for (subset, folder), group in groups.items():
        bad, records = sum(its.bad for _, its in group), sum(its.records for _, its in group)
        if bad and bad / records > (allowed := group[0][0].read.max_bad_fraction):
            examples = ", ".join(_examples(shard for shard, its in group if its.bad))
            command = "corpus download" + f" --subset {subset}" * (subset != DEFAULT_SUBSET)
            raise CorpusError(
                f"{bad:,} of {records:,} records are bad, more than {allowed * 100:g}%; {examples}",
                f"mend those files, leave them out with --exclude, or have them skipped with {command} "
                "--max-bad-fraction",
                file=folder,
            )


def _may_hold(shard: Shard, paths: Collection[str]) -> bool:
    """Whether the shard may hold one of these paths. It reads no documents, so any archive counts as a maybe."""
    origin = shard.raw.origin
    if origin and origin.path:
        is_inside = origin.role == SHARD and any(path.startswith(f"{origin.path}/") for path in paths)
        return origin.path in paths or is_inside
    if not (shard.root / shard.raw.path).exists() and shard.discards_raw:
        return bool(shard.raw.reading)
    with (shard.root / shard.raw.path).open("rb") as file:
        if origin:
            return any(path in paths for path in packs.paths_in(file, Request(shard.raw.source, shard.read)))
        return bool(shard.raw.reading) or contents.is_tar(contents.head_of(file) or b"")


def documents_at(shards: Iterable[Shard], paths: Iterable[str]) -> dict[str, list[tuple[str, int]]]:
    """The shard's name and the record of each document, removed or not, that came from one of these paths.

    It reads only the files and packs that have such a path, and archives. A path with no document has no key.
    """
    wanted, found = set(paths), defaultdict(list)
    for shard in shards:
        if not _may_hold(shard, wanted):
            continue
        shard.check()
        origin = shard.raw.origin
        own = origin.path if origin and origin.role != SHARD else None
        for batch in shard.original().documents(whole=True):
            for record, fields in zip(batch.numbers, batch.fields or ()):
                if isinstance(path := own or fields.get("path"), str) and path in wanted:
                    found[path].append((shard.raw.name, record))
    return dict(found)
