"""Ids back to text, with the tokenizer that made them."""

from collections.abc import Callable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.manifest import Vocabulary
from corpus_cli.core.settings import require
from corpus_cli.core.vocabulary import BYTE_SPECIALS, BYTES, copy_path, has_copy
from loader.batches import IGNORE
from loader.opening import Opened
from loader.options import Options
from loader.stored.prepared import PreparedSource
from loader.threads import cached_property


def _from_bytes(ids: list[int]) -> str:
    names = {number: name for name, number in BYTE_SPECIALS.items()}
    return "".join(
        "".join(names[number] for number in run) if is_special else bytes(run).decode(errors="replace")
        for is_special, run in groupby(ids, names.__contains__)
    )


class Decoder:
    """It loads the tokenizer on first use, as a run on token shards needs none."""

    def __init__(self, vocabulary: Vocabulary, sources: Opened, options: Options) -> None:
        self._vocabulary, self._sources, self._options = vocabulary, sources, options

    def _folders(self) -> Iterator[Path]:
        yield from (s.data.workspace.tokens for s in self._sources.values() if isinstance(s, PreparedSource))
        yield self._options.tokenizers

    @cached_property
    def _decode(self) -> Callable[[list[int]], str]:
        vocabulary = self._vocabulary
        if vocabulary.sha256 == BYTES:
            return _from_bytes
        if not (folder := next((folder for folder in self._folders() if has_copy(folder, vocabulary)), None)):
            fix = "run `corpus tokenize` to put it back, or name it with tokenizer="
            raise CorpusError(f"the workspace lacks its copy of the tokenizer {vocabulary.source}", fix)
        from tokenizers import Tokenizer

        tokenizer: Any = Tokenizer.from_file(str(copy_path(folder, vocabulary)))
        tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From tokenizers 1.0 on.
        return lambda ids: tokenizer.decode(ids, skip_special_tokens=False)

    def decode(self, ids: Any) -> Any:
        """One text for a row of ids, and a list of texts for rows."""
        rows = ids.tolist() if hasattr(ids, "tolist") else ids
        if isinstance(rows, list | tuple) and rows and np.ndim(rows[0]):
            return [self.decode(row) for row in rows]
        row, size = np.atleast_1d(rows), self._vocabulary.size
        require(
            row.dtype.kind in "iu" or not row.size, "ids must be whole numbers, such as a row of batch['input_ids']"
        )
        row = row[row != IGNORE]
        unknown = row[(row < 0) | (row >= size)].tolist()
        require(not unknown, f"the tokenizer has no id {unknown and unknown[0]}: its ids are 0 to {size - 1:,}")
        return self._decode(row.tolist())

    def document_text(self, ids: np.ndarray, offset: int, is_end: bool) -> str:
        """A stretch of one document, without the BOS and the EOS that were put around it."""
        ids = ids[int(offset == 0 and ids[0] == self._vocabulary.bos_id) :]
        return self._decode(ids[: len(ids) - int(is_end and self._vocabulary.eos_id in ids[-1:])].tolist())

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self._vocabulary.dtype)
