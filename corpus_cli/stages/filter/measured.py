"""Shards with their measures, whether or not the workspace has a filter."""

from dataclasses import replace

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.shards import Shard
from corpus_cli.core.tasks import Executor, Progress
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.filter.measuring import Measure
from corpus_cli.stages.shard_tasks import run_on_shards


def measured(shards: list[Shard], executor: Executor, progress: Progress) -> list[Shard]:
    """The same shards, each with `measures` and `counts`. The caller holds the workspace for writing.

    One that no filter has read is read once for its sizes, URLs and fields, which stay until `prune`. No stage changes.
    A filter's own files are not hashed here, so that the caller can do it in its tasks.
    """
    lacking = [shard.unjudged().uncut() for shard in shards if not shard.measures]
    absent = (shard for shard in lacking if not Measure({}).receipt_path(shard).exists())
    if (shard := next(absent, None)) and Workspace(shard.root).is_read_only:
        raise CorpusError(
            f"{shard.root} is read-only, and this needs its documents' sizes and fields, which are not stored yet",
            "have someone who can write there run `corpus report` once, or work on a copy",
        )
    made = iter(run_on_shards(Measure({}), lacking, executor, progress).receipts if lacking else ())
    return [
        shard if shard.measures else replace(shard, measures=(its := next(made)).measures, counts=its.counts)
        for shard in shards
    ]
