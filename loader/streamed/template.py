"""The chat template of a raw source. Unless the user names one, it is looked for only when a conversation comes."""

import os
from pathlib import Path

from corpus_cli.core.chat import templates
from corpus_cli.core.errors import UsageError
from corpus_cli.core.files import locked
from corpus_cli.core.manifest import Stored, Vocabulary
from loader.options import Options, cache_errors, flags_as_arguments
from loader.source import Source


class SourceTemplate:
    def __init__(self, source: Source, vocabulary: Vocabulary, options: Options) -> None:
        self._shown, self._vocabulary, self._options = source.shown, vocabulary, options
        self._choice = templates.absolute(os.fspath(source.chat_template or ""))
        self._copy: Stored | None = None
        # For the keys of blocks. The tokenizer's own template is not known yet, so their receipts answer for that.
        self.key = (self.sha256(),) if self._choice else ()

    def _found(self) -> Stored:
        if not self._copy:
            folder = self._options.tokenizers
            # One process asks the Hub, and the rest find its answer.
            with flags_as_arguments(), cache_errors(self._options.cache_folder), locked(folder / "chat-template.lock"):
                self._copy = templates.find_template(folder, self._vocabulary, self._choice)
        return self._copy

    def path(self) -> Path:
        return self._options.tokenizers / self._found().path

    def sha256(self) -> str:
        return self._found().sha256[:32]

    @property
    def used(self) -> str | None:
        return self.sha256() if self._copy else None

    def check(self, saved: str | None) -> None:
        if saved and saved != self.sha256():
            raise UsageError(
                f"the state read the conversations of {self._shown} with another chat template",
                "give that one as Source(chat_template=...), or give this source a new name and pass remix=True",
            )
