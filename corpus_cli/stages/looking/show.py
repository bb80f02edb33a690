"""One document, whole."""

from typing import Any

from corpus_cli.core.chat.conversation import Conversation, as_field, with_text
from corpus_cli.core.errors import CorpusError
from corpus_cli.core.kept import ABSENT
from corpus_cli.core.manifest import FilterManifest
from corpus_cli.core.passes import Documents, with_cuts
from corpus_cli.core.shards import Shard, current_shards
from corpus_cli.core.tasks import SERIAL, Executor
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.audit import verdict_of
from corpus_cli.stages.looking.answers import Shown
from corpus_cli.stages.looking.filtering import edits_of, measures_of
from corpus_cli.stages.looking.matching import texts_of
from corpus_cli.stages.looking.names import locate, no_record
from corpus_cli.stages.looking.passages import lines_cut


def _original(shard: Shard, record: int) -> Documents:
    def skipped(number: int, reason: str) -> None:
        if number == record:
            raise CorpusError(f"{shard.raw.name}:{record} is no document, as it was skipped: {reason}")

    shard.check()
    for batch in shard.original().documents(whole=True, skipped=skipped):
        if record in batch.numbers:
            return batch.take([batch.numbers.index(record)])
        if batch.numbers[-1] > record:
            break
    raise no_record(shard, record)


def _without_text(fields: dict[str, Any], keys: list[str], text: Any) -> dict[str, Any]:
    """A record without its text field, to which `keys` lead."""
    if fields.get(name := ".".join(keys)) == text:
        return {key: value for key, value in fields.items() if key != name}
    if keys[1:] and isinstance(inner := fields.get(keys[0]), dict):
        return fields | {keys[0]: _without_text(inner, keys[1:], text)}
    return fields


def show(workspace: Workspace, document: str, executor: Executor = SERIAL) -> Shown:
    """A document's `text` as it is now, its `fields` and `measures`, its `cuts`, what was `masked`, and its `verdict`.

    A conversation also has its `messages`.

    Args:
        workspace: The stages before `tokenize` must be current.
        document: Its name, as `SHARD:RECORD`, or its path or URL.
        executor: Looks up a path or URL. By default the caller does.
    """
    chain = workspace.chain()
    shard, record = locate(shards := current_shards(chain), document, executor)
    original, filtered = _original(shard, record), chain.last(FilterManifest)
    measures, [first], verdict = measures_of(shard.uncut(), original), original.texts, verdict_of(shard, record)
    if shard.kept and first == ABSENT:
        raise CorpusError(
            f"{verdict.document} was removed as {verdict.reason}, and its text was let go by --discard-raw",
            f"`corpus explain` has the verdict. To read it, download {verdict.source} into another --dir",
        )
    text = next(texts_of(shard.uncut(), {record}))[1] if measures["edited"] else first
    cuts, masked = (
        edits_of(filtered.steps.of(shard.raw.subset), shard, original, text, measures)
        if filtered and not shard.kept  # What is kept of a discarded shard is already edited.
        else ([], [])
    )
    cuts += lines_cut(shards, shard, record, text)
    if (rest := with_cuts(shard, Documents([record], [text])).texts[0]) != text:
        text, measures = rest, measures | {"bytes": len(rest.encode()), "edited": True}
    fields = _without_text((original.fields or [{}])[0], shard.read.text_field.split("."), as_field(first))
    return Shown(
        document=verdict.document,
        source=verdict.source,
        subset=shard.raw.subset,
        verdict=verdict.verdict,
        reason=verdict.reason,
        keeper=verdict.keeper,
        text=str(text),
        fields=with_text(fields, first, text),
        measures=measures,
        cuts=cuts,
        masked=masked,
        original=str(first) if measures["edited"] and not shard.kept else None,
        messages=text.messages if isinstance(text, Conversation) else None,
    )
