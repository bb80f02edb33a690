"""A plain reference for steered runs: one list of spans, from which rows are taken a token at a time.

Each document is written in two characters of its own, so that an id shows its document and its source.
"""

import random
from functools import cache
from itertools import groupby
from typing import NamedTuple

from corpus_cli import DownloadSettings, TokenizeSettings, Workspace, download, tokenize
from loader import Source, TokenLoader
from tests.support import jsonl

SPAN, EOS, IGNORE = 24, 256, -100
LENGTHS = (1, 2, 3, 4, 6, 8, 12, 24)
MAX_SPANS = 600


class Token(NamedTuple):
    id: int
    document: str | None  # None is padding.
    source: str = ""


PADDING = Token(EOS, None)


class Corpora:
    """The workspaces "web" and "code", and the streamed source "raw"."""

    def __init__(self, folder):
        rng, codes = random.Random(0), iter(range(32, 128, 2))
        self.paths, self.texts, self.owners = {}, {}, {}
        self.options = {"tokenizer": "bytes", "cache_dir": folder / "cache", "shuffle_window": 2, "block_size": 150}
        for source in ("code", "raw", "web"):
            self.paths[source] = folder / source
            self.paths[source].mkdir()
            for shard in (f"{source}-{number}.jsonl" for number in range(4)):
                names = [f"{shard}:{record}" for record in range(1, 5)]
                for name, code in zip(names, codes):
                    # No length leaves an EOS alone in a span, which would not show its source.
                    length = rng.choice([size for size in range(2, 80) if size % SPAN])
                    self.texts[name] = "".join(rng.choices([chr(code), chr(code + 1)], k=length - 1)) + chr(code + 1)
                    self.owners[code] = self.owners[code + 1] = source, name
                (folder / source / shard).write_bytes(jsonl(self.texts[name] for name in names))
            if source != "raw":
                workspace = Workspace(folder / f"{source}-data")
                download(workspace, DownloadSettings((str(folder / source),), dedup=False))
                tokenize(workspace, TokenizeSettings("bytes"))
                self.paths[source] = workspace.root
        self.spans_of = cache(self._spans_of)

    def loader(self, weights, *arguments, **options):
        sources = {name: Source(self.paths[name], weight) for name, weight in weights.items()}
        return TokenLoader(sources, *arguments, **self.options, **options)

    def _spans_of(self, source, packing):
        """A source's spans in its own order, each with the token after it, from an unsteered loader."""
        loader = self.loader({source: 1}, SPAN, MAX_SPANS, packing=packing, steps=1)
        [batch] = loader
        inputs, labels = batch["input_ids"].tolist(), batch["labels"].tolist()
        spans = [[] for _ in inputs]
        for stretch in loader.provenance(0):
            ids = inputs[stretch["row"]][stretch["start"] :][: stretch["tokens"]]
            spans[stretch["row"]] += [Token(one, stretch["document"], source) for one in ids]
        for span, (*_, last) in zip(spans, labels):
            span += [PADDING] * (SPAN - len(span))
            owner = span[-1].document if last == EOS else self.owners.get(last, (None, None))[1]
            span.append(PADDING if last == IGNORE else Token(last, owner, source))
        return spans

    def spans(self, phases, packing, count):
        """The first spans of a mixture whose weights change at these spans, by a loader of one span a step."""
        own = {name: iter(self.spans_of(name, packing)) for name in phases[0]}
        plain = self.loader(phases[0], SPAN, 1, packing=packing, phases=phases, steps=count)
        return [next(own[self.owners[int(batch["input_ids"].min())][0]]) for batch in plain]


def places(sizes):
    """For each step of this (batch size, context length), the (start, stop) of its rows in the line of spans."""
    position, steps = 0, []
    for batch_size, length in sizes:
        steps.append([])
        for _ in range(batch_size):
            stop = position + 1
            while stop % length:
                stop += 1
            steps[-1].append((position, stop))
            position = stop
    return steps


def expected_row(spans, place, length, excluded=(), shift_labels=True, mask_across_documents=False):
    number, start = divmod(place[0], SPAN)
    span, stop = spans[number], start + place[1] - place[0]
    # An EOS ends its document, even where the same document follows in another pass.
    numbers = [sum(token.id == EOS for token in span[:index]) for index in range(SPAN + 1)]
    numbers = [number if token.document else -1 for number, token in zip(numbers, span)]

    def label(index):
        is_first = index == start or numbers[index] != numbers[index - 1]
        is_masked = span[index].document in (None, *excluded) or (mask_across_documents and is_first)
        return IGNORE if is_masked else span[index].id

    padding = length - (stop - start)
    documents = [number - numbers[start] if number >= 0 else -1 for number in numbers[start:stop]] + [-1] * padding
    return {
        "input_ids": [EOS if token.document in excluded else token.id for token in span[start:stop]] + [EOS] * padding,
        "labels": [label(index + shift_labels) for index in range(start, stop)] + [IGNORE] * padding,
        "document_ids": documents,
        "position_ids": [index for _, run in groupby(documents) for index, _ in enumerate(run)],
    }


def tokens_at(spans, place):
    number, start = divmod(place[0], SPAN)
    return spans[number][start : start + place[1] - place[0]]
