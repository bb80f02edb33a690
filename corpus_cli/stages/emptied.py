"""A note on the subsets of which dedup kept nothing."""

from collections import Counter

from corpus_cli.core.errors import some
from corpus_cli.core.manifest import DedupManifest
from corpus_cli.core.workspace import Workspace


def emptied_note(workspace: Workspace) -> str:
    """Right after dedup. It is empty if there are none, or if there is one subset, whose totals say it already."""
    download = workspace.downloaded()
    if not download.dedup or len(download.reads) == 1 or not (judged := workspace.last(DedupManifest)):
        return ""
    given, removed = Counter[str](), Counter[str]()
    for raw, shard in zip(download.shards, judged.shards):
        given[raw.subset] += shard.counts.documents - shard.filtered
        removed[raw.subset] += shard.removed
    emptied = [name for name, count in given.items() if 0 < count == removed[name]]
    if not emptied:
        return ""
    return (
        f"Dedup removed every document of the subset{'s' * (len(emptied) > 1)} {some(emptied, 20)}. "
        "If two subsets share a document, the first keeps it; manifests/tombstones.csv has the reasons."
    )
