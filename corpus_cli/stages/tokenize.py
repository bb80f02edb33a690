"""Turn each shard's kept documents into a token file, and its validation documents into another."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import compress, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from corpus_cli.core import checksums, engines, token_files
from corpus_cli.core.chain import Chain
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import fingerprint
from corpus_cli.core.ledger import shard_ledgers
from corpus_cli.core.manifest import Counts, Stored, TokenFile, TokenizeManifest, TokenShard, Vocabulary
from corpus_cli.core.settings import TokenizeSettings
from corpus_cli.core.shards import READER_VERSION, Shard, current_shards
from corpus_cli.core.tables import StoredWriter, skip_writer, stored_file, write_skipped
from corpus_cli.core.tasks import SERIAL, Executor, Progress, silent
from corpus_cli.core.token_files import TokenWriter
from corpus_cli.core.vocabulary import absolute, copy_path, find_vocabulary, has_copy, rechecked
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.marks import Marks, advise_on_marks, most_marks
from corpus_cli.stages.parts import Parts
from corpus_cli.stages.runners import HEX, Runner, others
from corpus_cli.stages.shard_tasks import ShardTask, run_on_shards


class Tokenized(NamedTuple):
    manifest: TokenizeManifest
    shards_tokenized: int


class _Receipt(Struct, frozen=True):
    counts: Counts
    files: list[TokenFile]
    skipped: Stored
    marks: Marks = Marks()


@dataclass(frozen=True)
class _Tokenizing(ShardTask[_Receipt]):
    step, receipt = "tokenize", _Receipt
    vocabulary: Vocabulary
    settings: TokenizeSettings
    threads: int

    def receipt_path(self, shard: Shard) -> Path:
        gone, records = hashlib.sha256(), shard.gone()
        while chunk := list(islice(records, 1 << 16)):
            gone.update(np.array(chunk, "<i8").data)
        engine = engines.engine_key(shard.root / "tokens", self.vocabulary, self.settings.engine)
        choices = self.vocabulary.identity, float(self.settings.validation_fraction), engine
        key = fingerprint((token_files.VERSION, READER_VERSION), *shard.identity, gone.hexdigest(), choices)[:16]
        return shard.root / "tokens" / ".receipts" / f"{shard.raw.name.partition('.')[0]}-{key}.json"

    @contextmanager
    def _writing(self, shard: Shard, receipt_path: Path) -> Iterator[tuple[dict[str, TokenWriter], StoredWriter]]:
        """A writer for each split, by its file's path in the workspace, and one for the skipped records."""
        folder = receipt_path.parent if shard.part else shard.root / "tokens"
        suffixes = [".h5"] + [".validation.h5"] * bool(self.settings.validation_fraction)
        with ExitStack() as stack:
            writers = {
                str(path.relative_to(shard.root)): stack.enter_context(token_files.token_writer(path, self.vocabulary))
                for path in (folder / f"{receipt_path.stem}{suffix}" for suffix in suffixes)
            }
            yield writers, stack.enter_context(stored_file(shard.root, receipt_path.with_suffix(".skipped")))

    def make(self, shard: Shard, receipt_path: Path) -> _Receipt:
        fraction, threads, marks = self.settings.validation_fraction, self.threads, Marks()
        if shard.part:  # The shard's cores are shared among its parts.
            threads = max(1, threads * shard.part.raw_bytes // shard.raw.raw_bytes)
        engines.set_threads(threads)
        encode = engines.encoder(shard.root / "tokens", self.vocabulary, self.settings.engine, shard.raw.name)
        with self._writing(shard, receipt_path) as (writers, skipped):
            for batch in (documents := shard.documents(skipped=skip_writer(skipped))):
                ids, numbers = encode(batch.texts, batch.numbers), batch.numbers
                marks = max(marks, most_marks(batch, self.vocabulary.eos_token))
                sides = batch.are_held_out(fraction) if fraction else [False] * len(ids)
                for side, writer in enumerate(writers.values()):
                    chosen = [held_out == side for held_out in sides]
                    writer.add(list(compress(ids, chosen)), list(compress(numbers, chosen)))
            files = [writer.finish(path) for path, writer in writers.items()]
        return _Receipt(documents.counts, files, skipped.stored, marks)

    def join(self, shard: Shard, receipt_path: Path, parts: Parts[_Receipt]) -> _Receipt:
        marks = Marks()
        with self._writing(shard, receipt_path) as (writers, skipped):
            for part in parts:
                marks = max(marks, part.marks)
                skipped.append(shard.root / part.skipped.path)
                for writer, file in zip(writers.values(), part.files):
                    writer.append(shard.root, file)
            files = [writer.finish(path) for path, writer in writers.items()]
        return _Receipt(parts.counts, files, skipped.stored, marks)

    def is_intact(self, root: Path, receipt: _Receipt) -> bool:
        files = (token_files.is_intact(root, file, self.vocabulary) for file in receipt.files)
        return receipt.skipped.is_intact(root) and all(files)

    def finish(self, root: Path, receipt: _Receipt) -> None:
        for file in receipt.files:
            checksums.ensure(root, file, self.vocabulary)

    def agrees(self, receipt: _Receipt, entry: TokenShard) -> bool:
        return (receipt.counts, receipt.files) == (entry.counts, entry.files)


def _vocabulary(workspace: Workspace, settings: TokenizeSettings, last: TokenizeManifest | None) -> Vocabulary:
    """A Hub tokenizer that the workspace already holds is not asked for again. A local one is read each time."""
    name, tokens, lock = settings.tokenizer, (settings.eos_token, settings.bos_token), workspace.lock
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
    workspace: Workspace,
    settings: TokenizeSettings = TokenizeSettings(),
    executor: Executor = SERIAL,
    progress: Progress = silent,
) -> Tokenized:
    """Turn the kept documents into HDF5 token shards. Only shards whose documents or settings changed are redone.

    Args:
        workspace: The stages before this one must be current.
        settings: The tokenizer, its EOS and BOS, and the validation split.
        executor: Runs the tasks: `Processes()` or `Ray(...)`. By default they run in the caller.
        progress: Is called with each `Step`, and with sentences for the user.

    Returns:
        The `manifest`, and `shards_tokenized`: how many were not there already.
    """
    settings = replace(settings, tokenizer=absolute(settings.tokenizer))
    with workspace.continuing() as chain:
        shards, earlier, last = current_shards(chain), chain.before(TokenizeManifest), chain.last(TokenizeManifest)
        vocabulary, reads_first = _vocabulary(workspace, settings, last), len(earlier) == 1
        progress(f"Each document ends with the EOS token {vocabulary.eos_token} (id {vocabulary.eos_id}).")
        if reads_first:
            progress("Taking every document, as the download was made with --no-dedup.")
        for advice in engines.advice(workspace.tokens, vocabulary, settings.engine, bool(settings.eos_token)):
            progress(f"{advice}.")

        chain.tell_of_lapses(progress)
        workspace.begin(TokenizeManifest)
        task = _Tokenizing(vocabulary, settings, threads=max(1, executor.workers // len(shards)))
        receipts, made = run_on_shards(task, shards, executor, progress, last)
        advise_on_marks(shards, [receipt.marks for receipt in receipts], progress)
        raws = [shard.raw for shard in shards]
        lists = [(raw.name, receipt.skipped) for raw, receipt in zip(raws, receipts)]
        with write_skipped(workspace.root, lists) if reads_first else nullcontext() as skipped:
            manifest = TokenizeManifest(
                parent=earlier[-1].sha256,
                libraries=engines.versions(settings.engine),
                settings=settings,
                vocabulary=vocabulary,
                skipped=skipped,
                overrides=chain.overrides_sha256,
                shards=[
                    TokenShard(raw.name, raw.source, receipt.counts, *receipt.files, subset=raw.subset)
                    for raw, receipt in zip(raws, receipts)
                ],
            )
            workspace.seal(manifest)
        return Tokenized(workspace.publish(manifest), made)


def _unused(chain: Chain) -> list[Path]:
    manifest, folder = chain.held(TokenizeManifest), chain.root / "tokens"
    stems = {Path(shard.train.path).stem for shard in manifest.shards} | {copy_path(folder, manifest.vocabulary).stem}
    return others(folder, f"*-{HEX * 16}.*", stems) + others(folder, f"tokenizer-{HEX * 12}.json", stems)


def _check_counts(chain: Chain) -> None:
    """The token files must hold as many documents as the earlier stages kept."""
    for (shard, lines), entry in zip(shard_ledgers(chain), chain.held(TokenizeManifest).entries):
        if (taken := sum(file.document_count for file in entry.files)) != lines["kept"]:
            raise CorpusError(
                f"the ledger does not add up: {lines['kept']:,} documents were kept, and {taken:,} were tokenized",
                f"delete dedup/ and tokens/ in {chain.root}, and every manifest but download.json; then run the stages",
                file=shard.raw.name,
            )


RUNNER = Runner(
    settings=lambda recipe: recipe.tokenize,
    build=lambda run: tokenize(run.workspace, run.recipe.tokenize, run.computing, run.progress),
    unused=_unused,
    check=_check_counts,
)
