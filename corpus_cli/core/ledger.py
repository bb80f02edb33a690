"""The account from records to tokens: records = blank + bad + documents, and documents = the removals + kept."""

from collections import Counter
from collections.abc import Iterable

from corpus_cli.core.chain import Chain
from corpus_cli.core.shards import Shard, shards_after

Ledger = dict[str, int]
REMOVALS = ("filtered", "duplicates", "contaminated", "repeated_passages", "removed_by_hand")
LOSSES = ("blank", "bad", *REMOVALS)
_FILES = ("files_left_out", "shards", "raw_bytes", "decompressed_bytes")
# Why web captures are blank.
TEXTLESS = "not_html not_200 revisit truncated undecodable too_large too_complex crashed no_main_text".split()  # noqa: SIM905
_ORDER = (*_FILES, "records", "blank", *TEXTLESS, "bad", "documents", *REMOVALS, "kept")


def _overridden(shard: Shard, lines: Ledger) -> None:
    """Dedup's table leaves restored documents out, so only a filter's can name one."""
    tombstoned = set(shard.tombstoned()) & {*shard.restored, *shard.removed}
    if restored := tombstoned.intersection(shard.restored):
        lines["filtered"] -= len(restored)
    if shard.removed:
        lines["removed_by_hand"] = len(set(shard.removed) - (tombstoned - restored))


def shard_ledgers(chain: Chain) -> list[tuple[Shard, Ledger]]:
    """For each shard, what the stages that are current say of it."""
    manifests, ledgers = chain.current(), []
    for index, shard in enumerate(shards_after(chain, manifests, overridden=True) if manifests else []):
        lines = {name: value for manifest in manifests for name, value in manifest.entries[index].ledger().items()}
        if "documents" in lines:
            if shard.removed or (shard.restored and "filtered" in lines):
                _overridden(shard, lines)
            lines["kept"] = lines["documents"] - sum(lines.get(name, 0) for name in REMOVALS)
        ledgers.append((shard, lines))
    return ledgers


def total(ledgers: Iterable[Ledger]) -> Ledger:
    sums: Counter[str] = Counter()
    for lines in ledgers:
        sums.update(lines)
    return {name: sums[name] for name in _ORDER if name in sums} | sums


def by_subset(ledgers: list[tuple[Shard, Ledger]]) -> dict[str, Ledger]:
    groups: dict[str, list[Ledger]] = {}
    for shard, lines in ledgers:
        groups.setdefault(shard.raw.subset, []).append(lines)
    return {name: total(group) for name, group in groups.items()}
