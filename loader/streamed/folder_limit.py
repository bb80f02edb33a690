"""The limit on bad records of a streamed folder of documents, which is never read whole before it is served."""

from collections import Counter

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.net.remote import SourceFile
from loader.streamed.contents import Held


def _folder(file: SourceFile) -> str | None:
    return file.origin.folder if file.origin and file.origin.shares_limit else None


class FolderLimit:
    """Each file that has not been read yet counts as one sound record."""

    def __init__(self, files: list[SourceFile], allowed: float) -> None:
        self._allowed = allowed
        self._seen: set[tuple[object, ...]] = set()
        self._bad: Counter[str | None] = Counter()
        self._records: Counter[str | None] = Counter()
        self._read: Counter[tuple[str, int]] = Counter()  # The records of each file so far.
        for file in files:
            self._records[_folder(file)] += len(file.members) or 1

    def check(self, blocks: list[Held]) -> None:
        for block in blocks:
            for part, documents, bad in block.stretches:
                file = block.parts[part].file
                name, presumed = (file.url, file.pack), len(file.members) or 1
                if (folder := _folder(file)) and (key := (name, block.folder.name)) not in self._seen:
                    self._seen.add(key)
                    self._bad[folder] += bad
                    before = max(presumed, self._read[name])
                    self._read[name] += documents + bad
                    self._records[folder] += max(0, self._read[name] - before)
        for folder, bad in self._bad.items():
            if bad / self._records[folder] > self._allowed:
                raise CorpusError(
                    f"{bad:,} of about {self._records[folder]:,} records are bad, more than {self._allowed * 100:g}%",
                    "check text_field, or raise max_bad_fraction; `corpus download` names the files",
                    file=folder,
                )
