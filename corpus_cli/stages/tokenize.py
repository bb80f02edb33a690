"""Turn each shard's kept documents into a token file, and its validation documents into another."""

import dataclasses
import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import compress, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from corpus_cli.core import checksums, engines, token_files
from corpus_cli.core.chain import Chain
from corpus_cli.core.chat import templates
from corpus_cli.core.chat.mixed import DocumentEncoder
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.files import fingerprint
from corpus_cli.core.ledger import shard_ledgers
from corpus_cli.core.manifest import Counts, Stored, TokenFile, TokenizeManifest, TokenShard, Vocabulary
from corpus_cli.core.settings import TokenizeSettings
from corpus_cli.core.shards import READER_VERSION, Shard, current_shards
from corpus_cli.core.tables import StoredWriter, skip_writer, stored_file, write_skipped
from corpus_cli.core.tasks import SERIAL, Executor, Progress, silent
from corpus_cli.core.token_files import TokenWriter
from corpus_cli.core.vocabulary import absolute, copy_path, find_vocabulary, has_copy, rechecked, remarks
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages import conversations
from corpus_cli.stages.conversations import NeedsTemplate, Tally, tally_of
from corpus_cli.stages.marks import Marks, advise_on_marks, most_marks
from corpus_cli.stages.parts import Parts
from corpus_cli.stages.runners import HEX, Runner, others
from corpus_cli.stages.shard_tasks import Done, ShardTask, run_on_shards


class Tokenized(NamedTuple):
    manifest: TokenizeManifest
    shards_tokenized: int


class _Receipt(Struct, frozen=True):
    counts: Counts
    files: list[TokenFile]
    skipped: Stored
    marks: Marks = Marks()
    tally: Tally = Tally()


@dataclass(frozen=True)
class _Tokenizing(ShardTask[_Receipt]):
    step, receipt = "tokenize", _Receipt
    vocabulary: Vocabulary
    settings: TokenizeSettings
    threads: int
    engine: str  # The one that does the work.
    template: Stored | None = None
    chat_subsets: frozenset[str] = frozenset()  # Only their shards get the template.

    def receipt_path(self, shard: Shard) -> Path:
        gone, records = hashlib.sha256(), shard.gone()
        while chunk := list(islice(records, 1 << 16)):
            gone.update(np.array(chunk, "<i8").data)
        # With "auto", what either engine made stands, so a workspace moves between environments with no work redone.
        either = ("tokenizers", "gigatoken") if self.settings.engine == "auto" else ()
        *made, own = (self._receipt_by(engine, shard, gone.hexdigest()) for engine in (*either, self.engine))
        return next(filter(Path.exists, made), own)

    def _receipt_by(self, name: str, shard: Shard, gone: str) -> Path:
        engine = engines.engine_key(shard.root / "tokens", self.vocabulary, name)
        choices = self.vocabulary.identity, float(self.settings.validation_fraction), engine
        key = fingerprint((token_files.VERSION, READER_VERSION), *shard.identity, gone, choices)[:16]
        stem = shard.raw.name.partition(".")[0]
        path = shard.root / "tokens" / ".receipts" / f"{stem}-{key}.json"
        # A shard that was ever done without a template holds no conversation.
        if self.template and shard.raw.subset in self.chat_subsets and not path.exists():
            return path.with_name(f"{stem}-{fingerprint(key, self.template.sha256)[:16]}.json")
        return path

    def _template(self, shard: Shard) -> Path:
        if not (self.template and shard.raw.subset in self.chat_subsets):
            raise NeedsTemplate(file=shard.raw.subset)
        return shard.root / self.template.path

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
        tally, template = Tally(), partial(self._template, shard)
        if shard.part:  # The shard's cores are shared among its parts.
            threads = max(1, threads * shard.part.raw_bytes // shard.raw.raw_bytes)
        engines.set_threads(min(threads, os.cpu_count() or 1))  # On a cluster, `threads` counts other nodes' cores too.
        encode = DocumentEncoder(shard.root / "tokens", self.vocabulary, self.engine, shard.raw.name, template)
        with self._writing(shard, receipt_path) as (writers, skipped):
            for batch in (documents := shard.documents(skipped=skip_writer(skipped))):
                (ids, masks), numbers = encode(batch.texts, batch.numbers), batch.numbers
                marks = marks if masks else max(marks, most_marks(batch, self.vocabulary.eos_token))
                tally += tally_of(numbers, ids, masks)
                sides = batch.are_held_out(fraction) if fraction else [False] * len(ids)
                for side, writer in enumerate(writers.values()):
                    chosen = [held_out == side for held_out in sides]
                    writer.add(
                        list(compress(ids, chosen)), list(compress(numbers, chosen)), list(compress(masks, chosen))
                    )
            files = [writer.finish(path) for path, writer in writers.items()]
        return _Receipt(documents.counts, files, skipped.stored, marks, tally)

    def join(self, shard: Shard, receipt_path: Path, parts: Parts[_Receipt]) -> _Receipt:
        marks, tally = Marks(), Tally()
        with self._writing(shard, receipt_path) as (writers, skipped):
            for part in parts:
                marks, tally = max(marks, part.marks), tally + part.tally
                skipped.append(shard.root / part.skipped.path)
                for writer, file in zip(writers.values(), part.files):
                    writer.append(shard.root, file)
            files = [writer.finish(path) for path, writer in writers.items()]
        return _Receipt(parts.counts, files, skipped.stored, marks, tally)

    def is_intact(self, root: Path, receipt: _Receipt) -> bool:
        files = (token_files.is_intact(root, file, self.vocabulary) for file in receipt.files)
        return receipt.skipped.is_intact(root) and all(files)

    def finish(self, root: Path, receipt: _Receipt) -> None:
        for file in receipt.files:
            checksums.ensure(root, file, self.vocabulary, is_hashed=True)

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


def _run(
    task: _Tokenizing, shards: list[Shard], executor: Executor, progress: Progress, last: TokenizeManifest | None
) -> tuple[Done[_Receipt], Stored | None]:
    """The receipts, and the chat template if there are conversations."""
    subsets, choice = task.chat_subsets, task.settings.chat_template
    while True:
        if (subsets or choice) and not task.template:
            template = conversations.checked_template(shards[0].root / "tokens", task.vocabulary, choice)
            task = dataclasses.replace(task, template=template)
        try:
            done = run_on_shards(dataclasses.replace(task, chat_subsets=subsets), shards, executor, progress, last)
            break
        except NeedsTemplate as error:
            subsets |= {error.file}
    tallies = [receipt.tally for receipt in done.receipts]
    if any(tally.conversations for tally in tallies):
        conversations.account_for(shards, tallies, progress)
        return done, task.template
    if choice:
        progress("No document is a conversation, so the chat template is not used.")
    return done, None


def tokenize(
    workspace: Workspace,
    settings: TokenizeSettings = TokenizeSettings(),
    executor: Executor = SERIAL,
    progress: Progress = silent,
) -> Tokenized:
    """Turn the kept documents into HDF5 token shards. Only shards whose documents or settings changed are redone.

    Args:
        workspace: The stages before this one must be current.
        settings: The tokenizer, its EOS and BOS, the chat template, and the validation split.
        executor: Runs the tasks: `Processes()`, `Ray(...)` or `Slurm(...)`. By default they run in the caller.
        progress: Is called with each `Step`, and with sentences for the user.

    Returns:
        The `manifest`, and `shards_tokenized`: how many were not there already.
    """
    settings = replace(
        settings, tokenizer=absolute(settings.tokenizer), chat_template=templates.absolute(settings.chat_template)
    )
    with workspace.continuing() as chain:
        shards, earlier, last = current_shards(chain), chain.before(TokenizeManifest), chain.last(TokenizeManifest)
        vocabulary, reads_first = _vocabulary(workspace, settings, last), len(earlier) == 1
        chats = conversations.subsets_that_open_with_one(shards)
        if has_texts := any(shard.raw.subset not in chats for shard in shards):  # A conversation gets no EOS or BOS.
            progress(f"Each document ends with the EOS token {vocabulary.eos_token} (id {vocabulary.eos_id}).")
        if reads_first:
            progress("Taking every document, as the download was made with --no-dedup.")
        engine, line = engines.choose(workspace.tokens, vocabulary, settings.engine)
        notes = remarks(vocabulary, workspace.tokens, bool(settings.eos_token)) if has_texts else []
        for advice in filter(None, [*notes, line]):
            progress(f"{advice}.")

        chain.tell_of_lapses(progress)
        workspace.begin(TokenizeManifest)
        task = _Tokenizing(
            vocabulary, settings, threads=max(1, executor.workers // len(shards)), engine=engine, chat_subsets=chats
        )
        (receipts, made), template = _run(task, shards, executor, progress, last)
        advise_on_marks(shards, [receipt.marks for receipt in receipts], progress)
        raws = [shard.raw for shard in shards]
        lists = [(raw.name, receipt.skipped) for raw, receipt in zip(raws, receipts)]
        with write_skipped(workspace.root, lists) if reads_first else nullcontext() as skipped:
            manifest = TokenizeManifest(
                parent=earlier[-1].sha256,
                libraries=engines.versions(engine),
                settings=settings,
                vocabulary=vocabulary,
                skipped=skipped,
                overrides=chain.overrides_sha256,
                template=template,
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
    stems |= {Path(manifest.template.path).stem} if manifest.template else set()
    patterns = f"*-{HEX * 16}.*", f"tokenizer-{HEX * 12}.json", f"chat-template-{HEX * 12}.json"
    return [path for pattern in patterns for path in others(folder, pattern, stems)]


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
