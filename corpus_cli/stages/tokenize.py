"""Turn each shard's kept documents into a token file, and its validation documents into another."""

import hashlib
import os
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import compress, islice
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from corpus_cli.core import engines, token_files
from corpus_cli.core.files import fingerprint, recall, write_json
from corpus_cli.core.manifest import Counts, Stored, TokenFile, TokenizeManifest, TokenShard, Vocabulary
from corpus_cli.core.settings import TokenizeSettings
from corpus_cli.core.tasks import SERIAL, Executor, Progress, advance, silent, ticker
from corpus_cli.core.text import documents
from corpus_cli.core.vocabulary import absolute, find_vocabulary, has_copy, rechecked
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.kept import KeptShard, kept_shards
from corpus_cli.stages.tables import intact, skip_writer, stored_file, write_skipped


class Tokenized(NamedTuple):
    manifest: TokenizeManifest
    shards_tokenized: int


class _Receipt(Struct, frozen=True):
    counts: Counts
    files: list[TokenFile]
    skipped: Stored


@dataclass(frozen=True)
class _Job:
    vocabulary: Vocabulary
    settings: TokenizeSettings
    threads: int


def is_validation(text: str, fraction: float) -> bool:
    """By the text alone, so that a document stays on its side whatever else changes."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big") < fraction * 2**64


def _key(job: _Job, shard: KeptShard) -> str:
    removed, records = hashlib.sha256(), shard.removed()
    while chunk := list(islice(records, 1 << 16)):
        removed.update(np.array(chunk, "<i8").data)
    versions = token_files.VERSION, documents.VERSION
    engine = engines.engine_key(shard.workspace.tokens, job.vocabulary, job.settings.engine)
    choices = job.vocabulary.identity, float(job.settings.validation_fraction), engine
    return fingerprint(versions, shard.raw.sha256, shard.read, removed.hexdigest(), choices)[:16]


def _tokenize_shard(job: _Job, shard: KeptShard) -> tuple[_Receipt, bool]:
    """The shard's token files, and whether they had to be made."""
    workspace, fraction = shard.workspace, job.settings.validation_fraction
    workspace.checked_shard(shard.raw)
    stem = f"{shard.raw.name.partition('.')[0]}-{_key(job, shard)}"
    receipt_path = workspace.tokens / ".receipts" / f"{stem}.json"
    receipt = recall(receipt_path, _Receipt)
    if (
        receipt
        and intact(workspace, receipt.skipped)
        and all(token_files.is_intact(workspace.root, file, job.vocabulary) for file in receipt.files)
    ):
        advance(shard.raw.raw_bytes)
        return receipt, False

    engines.set_threads(job.threads)
    encode = engines.encoder(workspace.tokens, job.vocabulary, job.settings.engine, shard.raw.name)
    paths = [workspace.tokens / f"{stem}.h5"] + [workspace.tokens / f"{stem}.validation.h5"] * bool(fraction)
    with ExitStack() as stack:
        writers = [stack.enter_context(token_files.token_writer(path, job.vocabulary)) for path in paths]
        skipped = stack.enter_context(stored_file(workspace, receipt_path.with_suffix(".skipped")))
        reader = shard.reader(skipped=skip_writer(skipped))
        for numbers, texts, *_ in shard.batches(reader):
            ids = encode(texts, numbers)
            sides = [is_validation(text, fraction) for text in texts] if fraction else [False] * len(texts)
            for side, writer in enumerate(writers):
                chosen = [held_out == side for held_out in sides]
                writer.add(list(compress(ids, chosen)), list(compress(numbers, chosen)))
        files = [writer.finish(workspace.relative(path)) for writer, path in zip(writers, paths)]
    write_json(receipt_path, receipt := _Receipt(reader.counts, files, skipped.stored))
    return receipt, True


def _vocabulary(workspace: Workspace, settings: TokenizeSettings) -> Vocabulary:
    """A Hub tokenizer that the workspace already holds is not asked for again. A local one is read each time."""
    last, lock = workspace.last(TokenizeManifest), workspace.lock
    name, tokens = settings.tokenizer, (settings.eos_token, settings.bos_token)
    if lock and name == lock.tokenize.tokenizer.partition("@")[0]:
        name = lock.tokenize.tokenizer
    if last and name in (last.settings.tokenizer, last.vocabulary.source) and not os.path.exists(name):
        known = (
            (last.settings.eos_token, last.settings.bos_token),
            (last.vocabulary.eos_token, last.settings.bos_token),
        )
        if tokens in known and has_copy(workspace.tokens, last.vocabulary):
            return rechecked(last.vocabulary, workspace.tokens)
        name = last.vocabulary.source
    return find_vocabulary(name, *tokens, workspace.tokens)


def tokenize(
    workspace: Workspace, settings: TokenizeSettings, executor: Executor = SERIAL, progress: Progress = silent
) -> Tokenized:
    settings = replace(settings, tokenizer=absolute(settings.tokenizer))
    workspace.downloaded()
    with workspace.writing():
        download = workspace.downloaded()
        dedup = workspace.judged(download)
        vocabulary = _vocabulary(workspace, settings)
        progress(f"Each document ends with the EOS token {vocabulary.eos_token} (id {vocabulary.eos_id}).")
        if not dedup:
            progress("Taking every document, as the download was made with --no-dedup.")
        for advice in engines.advice(workspace.tokens, vocabulary, settings.engine, bool(settings.eos_token)):
            progress(f"{advice}.")

        job = _Job(vocabulary, settings, threads=max(1, executor.workers // len(download.shards)))
        tick = ticker(progress, "tokenize", sum(shard.raw_bytes for shard in download.shards))
        results = executor.map(partial(_tokenize_shard, job), kept_shards(workspace, download, dedup), tick)
        receipts = [receipt for receipt, _ in results]
        shards = [TokenShard(raw.name, raw.source, r.counts, *r.files) for raw, r in zip(download.shards, receipts)]
        with nullcontext() if dedup else write_skipped(workspace, download, [r.skipped for r in receipts]) as skipped:
            manifest = TokenizeManifest(
                parent=(dedup or download).sha256,
                libraries=engines.versions(settings.engine),
                settings=settings,
                vocabulary=vocabulary,
                skipped=skipped,
                shards=shards,
            )
            workspace.seal(manifest)
        return Tokenized(workspace.publish(manifest), sum(fresh for _, fresh in results))
