"""Streamed order version 2 as docs/formats.md states it, on whole files in memory, for the tokenizer "bytes"."""

from itertools import pairwise, zip_longest
from typing import NamedTuple

from loader.permutation import shuffled

EOS = 256


class File(NamedTuple):
    name: str
    size: int  # On disk.
    documents: list  # Each a record and a text.
    groups: list = ()  # Of Parquet: each row group's bytes of text by the footer, and its last record.

    @property
    def estimate(self):
        return self.size * (4 if self.name.endswith((".gz", ".zst", ".parquet")) else 1)


def bundles_of(files, block_size):
    bundles, is_open = [], False
    for file in files:
        is_small = 4 * file.estimate <= block_size
        if is_small and is_open and sum(one.estimate for one in [*bundles[-1], file]) <= block_size:
            bundles[-1].append(file)
        else:
            bundles.append([file])
        is_open = is_small
    return bundles


def strands_of(bundle, block_size):
    """Each as its documents, and whether it is a run of row groups."""
    named = [(file.name, record, text) for file in bundle for record, text in file.documents]
    if len(bundle) > 1 or not bundle[0].name.endswith(".parquet"):
        return [(named, False)]
    lasts, size = [0], block_size
    for text_bytes, last in bundle[0].groups:
        if size >= block_size:
            lasts.append(last)
            size = 0
        lasts[-1], size = last, size + text_bytes
    if len(lasts) > 2 and size < block_size // 2:
        del lasts[-2]
    return [([one for one in named if low < one[1] <= high], True) for low, high in pairwise(lasts)]


def size_of(documents):
    return sum(len(text.encode()) for *_, text in documents)


def blocks_of(documents, is_run, starts_small, block_size, first_block):
    borders = {first_block << n for n in range(40) if starts_small and first_block << n <= block_size}
    borders |= set(range(block_size * (1 + is_run), size_of(documents) + 1, block_size))
    blocks, text = [[]], 0
    for document in documents:
        blocks[-1].append(document)
        before, text = text, text + size_of([document])
        if any(before < border <= text for border in borders):
            blocks.append([])
    return blocks


def windows(files, epoch, seed, length, block_size, width, first_block):
    """The documents that each window of a pass brings, as (file, record, text)."""
    bundles = bundles_of(files, block_size)
    starters, text = [], 0
    for index in shuffled(len(bundles), seed, "data", 0, "files").tolist()[: 16 * width]:
        if text < width * block_size:
            starters.append(index)
            text += min(block_size, sum(file.estimate for file in bundles[index]))

    def strands(index):
        found = strands_of(bundles[index], block_size)
        orders = [shuffled(len(found), seed, "data", number, "blocks", index).tolist() for number in (0, epoch)]
        small = orders[0][: max(1, width + 1 - len(bundles))] if index in starters else []
        for place in orders[1]:
            blocks = blocks_of(*found[place], place in small, block_size, first_block)
            # A bundle learns that its last files are empty only as it opens them.
            has_more_files = found[place][0] and found[place][0][-1][0] != bundles[index][-1].name
            yield blocks[:-1] if len(blocks) > 1 and not blocks[-1] and not has_more_files else blocks

    order, waiting = shuffled(len(bundles), seed, "data", epoch, "files").tolist(), []
    for first in range(0, len(order), width):
        turns = zip_longest(*map(strands, order[first : first + width]))
        waiting += [strand for turn in turns for strand in turn if strand]
    queue, waiting, found = waiting[:width], waiting[width:], []
    while queue:
        least = width * block_size - block_size // 2
        least = max(32 * length, least if epoch else min(least, first_block * 2 ** len(found) // 2))
        blocks = []
        while queue and size_of(sum(blocks, [])) < least and len(blocks) < 16 * width:  # noqa: RUF017
            block, *rest = queue.pop(0)
            blocks.append(block)
            queue += [rest] if rest else [waiting.pop(0)] if waiting else []
        found.append([document for block in blocks for document in block])
    return found


def concat_rows(windows, epoch, seed, length):
    """Each row as a list of (id, document)."""
    rows, ids = [], []
    for index, documents in enumerate(windows):
        ids += [(id, f"{name}:{record}") for name, record, text in documents for id in (*text.encode(), EOS)]
        cut = [ids[start : start + length + 1] for start in range(0, len(ids) - length, length)]
        rows += [cut[place] for place in shuffled(len(cut), seed, "data", epoch, "rows", 0, index)]
        ids = ids[len(cut) * length :]
    return rows
