"""What a workspace knows of records that a source does not serve."""

import numpy as np

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.shards import Shard, current_shards
from loader.stored.workspaces import Prepared
from loader.threads import cached_property


class Known:
    def __init__(self, data: Prepared) -> None:
        self._data, self._entries = data, {shard.name: shard for shard in data.manifest.shards}
        self._served = {shard.file.path: shard for shard in data.array.shards}

    def tokenized(self, name: str) -> list[np.ndarray] | None:
        """A shard's records in each split, or None if a file that the source does not need is absent."""
        root, shard = self._data.workspace.root, self._entries[name]
        other_file = self._data.array.other_file
        files = (self._served.get(file.path) or other_file(root, file, name, shard.source) for file in shard.files)
        try:
            return [file.column("records") for file in files if file.file.document_count]
        except CorpusError:
            return None

    @cached_property
    def _judged(self) -> dict[str, Shard]:
        try:
            return {shard.raw.name: shard for shard in current_shards(self._data.workspace.chain())}
        except CorpusError:  # The folder holds the tokens alone, or its stages have moved on.
            return {}

    def last_record(self, name: str) -> int:
        """It exceeds the count of records where a file has empty lines, which have numbers too."""
        counts, tokenized = self._entries[name].counts, self.tokenized(name)
        if tokenized is None or (name not in self._judged and sum(map(len, tokenized)) < counts.documents):
            return max(counts.records, counts.decompressed_bytes)  # No file has more lines than bytes.
        removed = max(self._judged[name].gone(), default=0) if name in self._judged else 0
        return max(counts.records, removed, *(int(records[-1]) for records in tokenized))
