"""Workspaces of random ids, for benchmarks that need a shape of data and no text."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from benchmarks.measure import CORPUS, Data, run
from corpus_cli.core.manifest import TokenizeManifest
from corpus_cli.core.token_files import token_writer
from corpus_cli.core.workspace import Workspace

DOCUMENT = 1000  # Tokens, on average.


def _model(data: Data) -> TokenizeManifest:
    folder = data.work / "model"
    if not folder.exists():
        (text := data.scratch() / "one.jsonl").write_text('{"text": "one"}\n')
        run(*CORPUS, "download", text, "--no-dedup", "--dir", folder)
        run(*CORPUS, "tokenize", "--tokenizer", "bytes", "--dir", folder)
    return Workspace(folder).tokenized()


def workspaces(
    data: Data, shards: int, tokens: int, parts: int = 1, copy: Callable[[Path, Path], object] = os.link
) -> list[Path]:
    """`shards` copies of one token file of `tokens` ids, shared out among `parts` workspaces."""
    model, original, rng = _model(data), data.scratch() / "tokens.h5", np.random.default_rng(0)
    documents = tokens // DOCUMENT
    with token_writer(original, model.vocabulary) as writer:
        borders = np.sort(rng.integers(0, tokens - documents, documents - 1))
        writer.add(
            np.split(rng.integers(0, 256, tokens - documents, np.uint16), borders), list(range(1, documents + 1))
        )
        file = writer.finish("")
    counts = replace(model.shards[0].counts, records=documents, documents=documents)
    entries = [
        replace(model.shards[0], name=str(n), counts=counts, train=replace(file, path=f"tokens/{n}.h5"))
        for n in range(shards // parts)
    ]
    made = [Workspace(data.scratch()) for _ in range(parts)]
    for workspace in made:
        workspace.tokens.mkdir()
        for entry in entries:
            copy(original, workspace.root / entry.train.path)
        workspace.publish(replace(model, shards=entries))
    return [workspace.root for workspace in made]


def manifest_of(root: Path) -> TokenizeManifest:
    return Workspace(root).require(TokenizeManifest)
