"""What the filter found in one document: its measures, the rules that it fails, and what was cut or masked.

It all comes from the stored columns and the built-in steps. No model, and none of the user's code, is run.
"""

import csv
import unicodedata
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from corpus_cli.core import block_lists
from corpus_cli.core.files import sha256_of
from corpus_cli.core.filter_settings import FilterSettings
from corpus_cli.core.manifest import FilterManifest
from corpus_cli.core.passes import Documents
from corpus_cli.core.query import view
from corpus_cli.core.shards import Shard
from corpus_cli.core.text import utf8
from corpus_cli.stages.filter import pii
from corpus_cli.stages.filter.judging import Judge
from corpus_cli.stages.filter.measuring import measure_batch
from corpus_cli.stages.filter.rules.measure import cuts
from corpus_cli.stages.filter.rules.table import text_rules
from corpus_cli.stages.filter.steps import Reading, judging_of
from corpus_cli.stages.looking.answers import Cut, Failure, Masked
from corpus_cli.stages.looking.selection import check_measures, stored


def _row(shard: Shard, schema: pa.Schema, record: int) -> pa.Table:
    check_measures(shard)
    return next(filter(len, (table.filter(pc.equal(table["record"], record)) for table in view.tables(shard, schema))))


def _entry(manifest: FilterManifest, subset: str, limit: str) -> str | None:
    """What a block list says at "list N line M", if the file is still as it was."""
    _, number, _, line = limit.split()
    path, sha256 = (filters.of(subset).block_urls[int(number) - 1] for filters in (manifest.settings, manifest.steps))
    return block_lists.entry(path, int(line)) if sha256_of(Path(path)) == sha256 else None


def _number(cell: str) -> float:
    return int(cell) if cell.isdecimal() else float(cell)


def failures(manifest: FilterManifest, shards: list[Shard], shard: Shard, record: int) -> list[Failure]:
    """Every step that refuses a document, in the order applied."""
    steps, found = manifest.steps.of(shard.raw.subset), []
    lists = tuple(block_lists.BlockListFile("", sha256) for sha256 in steps.block_urls)  # Their indexes are enough.
    judging = judging_of(steps, lists, steps.language)
    # A condition may name a field that only other shards have.
    alike = [other for other in shards if manifest.steps.of(other.raw.subset) == steps] if steps.where else [shard]
    judge = Judge(judging, stored(alike, view.stored_schema))
    numeric = {"left_empty", *(rule.name for rule in (*judging.rules, judging.language_score) if rule)}
    for rule, *cells in judge.every_refusal(shard.root, _row(shard, judge.wanted(), record)):
        value, limit = next(csv.reader([",".join(cells)]))
        if rule in numeric and limit:
            found.append(Failure(rule, _number(value), _number(limit)))
        else:
            entry = _entry(manifest, shard.raw.subset, limit) if rule == "blocked_url" and limit else None
            found.append(Failure(rule, value or None, limit or None, entry))
    return found


def measures_of(shard: Shard, original: Documents) -> dict[str, Any]:
    """The stored measures of one document. With no filter, those that need none."""
    if shard.measures:
        schema = stored([shard], view.measure_schema)
        return _row(shard, schema, original.numbers[0]).select(schema.names).to_pylist()[0]
    measures = measure_batch(Reading(), shard, original).measures
    return {name: pa.array(values)[0].as_py() for name, values in measures.items() if name != "record"}


def edits_of(
    steps: FilterSettings, shard: Shard, original: Documents, text: str, measures: dict[str, Any]
) -> tuple[list[Cut], list[Masked]]:
    """What the line rules cut, and what was masked in the rest. `text` is the document as it is now."""
    measuring, cut, masked = text_rules(steps).measuring, [], []
    if any(measures[name] for name in measuring.columns if name.startswith("cut_")) and not measures["left_empty"]:
        normal = unicodedata.normalize("NFC", original.texts[0]) if steps.normalize else original.texts[0]
        cut = [Cut(*pair) for pair in cuts(normal, measuring)]
    if steps.mask_pii and (measures["emails"] or measures["ip_addresses"]):
        [rest] = utf8.decoded(measure_batch(Reading(bool(steps.normalize), rules=measuring), shard, original).texts)
        # A function of the user's may have cut an address before it could be masked.
        masked = [Masked(address, stand_in) for address, stand_in in pii.found(rest) if stand_in in text]
    return cut, masked
