"""Restore documents, or undo that, without judging again.

The table of tombstones leaves out the rows of restored documents, and no other verdict depends on them. So a change to
the list is one pass over the table. The rows that it leaves out are kept in a receipt, from which an undo takes them.
The table of cuts keeps all its rows, and marks those of restored documents.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from corpus_cli.core.cuts import all_cuts
from corpus_cli.core.files import read_range
from corpus_cli.core.manifest import DedupManifest, JudgedShard, Restored, Table
from corpus_cli.core.receipts import read_receipt, write_receipt
from corpus_cli.core.tables import StoredWriter, intact, record_of, rows_of, stored_file
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.dedup.cut_table import cut_table, write_cuts
from corpus_cli.stages.dedup.tombstones import HEADER, REPEATED_PASSAGES, Spared

ROWS_AT_A_TIME = 8192


class _Receipt(Struct):
    rows: Spared


def _receipt_path(workspace: Workspace, manifest: DedupManifest) -> Path:
    return workspace.dedup / f"spared-{manifest.sha256[:24]}.json"


def publish(workspace: Workspace, manifest: DedupManifest, spared: Spared) -> DedupManifest:
    """The receipt is named by its manifest and written first, so a kill cannot pair it with another."""
    path = _receipt_path(workspace, workspace.seal(manifest))
    if spared:
        write_receipt(path, _Receipt(spared))
    manifest = workspace.publish(manifest)
    for other in set(workspace.dedup.glob("spared-*.json")) - {path}:
        other.unlink(missing_ok=True)
    return manifest


def _by_shard(entries: list[Restored]) -> dict[str, set[int]]:
    records = defaultdict(set)
    for entry in entries:
        records[entry.shard].add(entry.record)
    return records


def _amended(
    table: StoredWriter, rows: Iterator[bytes], entry: JudgedShard, added: set[int], undone: set[int], spared: Spared
) -> JudgedShard:
    """Write one shard's rows, and bring `spared` up to date."""
    reasons: Counter[bytes] = Counter()
    returning = [spared.pop(f"{entry.name}:{record}").encode() for record in sorted(undone)]
    spared |= {f"{entry.name}:{record}": "" for record in sorted(added)}

    def staying() -> Iterator[bytes]:
        for row in heapq.merge(rows, filter(None, returning), key=record_of):
            if (record := record_of(row)) in added:
                spared[f"{entry.name}:{record}"] = row.decode()
            else:
                reasons[row.split(b",", 2)[1]] += 1
                yield row + b"\n"

    lines = staying()
    place = table.write_slice(iter(lambda: b"".join(islice(lines, ROWS_AT_A_TIME)), b""))
    return replace(
        entry,
        duplicates=reasons[b"duplicate"],
        contaminated=reasons[b"contaminated"],
        repeated_passages=reasons[REPEATED_PASSAGES.encode()],
        tombstones=place,
    )


def amend(workspace: Workspace, last: DedupManifest, restored: list[Restored]) -> DedupManifest | None:
    """Publish what judging again with this list would. None if a table is damaged, or a row to put back is lost."""
    root, was, now = workspace.root, _by_shard(last.restored), _by_shard(restored)
    receipt = read_receipt(_receipt_path(workspace, last), _Receipt)
    spared = receipt.rows if receipt else {}
    undone = (f"{name}:{record}" for name, records in was.items() for record in records - now[name])
    if not (all(name in spared for name in undone) and intact(root, last.tombstones, *filter(None, [last.cuts]))):
        return None
    if last.restored == restored:
        return last
    workspace.begin(DedupManifest)
    path, entries = root / last.tombstones.path, []
    with stored_file(root, path) as table, cut_table(workspace, bool(last.cuts)) as cuts, path.open("rb") as old:
        table.write(HEADER)
        for entry in last.shards:
            place, before, after = entry.tombstones, was[entry.name], now[entry.name]
            if cuts:
                entry = replace(entry, cuts=write_cuts(cuts, all_cuts(root, entry.cuts), after))
            if before == after:
                entries.append(replace(entry, tombstones=table.write_slice(read_range(old, place.start, place.length))))
            else:
                rows = rows_of(root, Table(last.stage, last.tombstones.path, place))
                entries.append(_amended(table, rows, entry, after - before, before - after, spared))
        tables = {"tombstones": table.stored, "cuts": cuts and cuts.stored}
        manifest = workspace.seal(replace(last, restored=restored, shards=entries, **tables))
    return publish(workspace, manifest, spared)
