"""The limit on bad records of a streamed folder of documents, which is never read whole before it is served."""

from collections import Counter

from corpus_cli.core.errors import CorpusError
from corpus_cli.core.net.remote import SourceFile
from loader.streamed.blocks import Block, BlockReceipt


def _folder(file: SourceFile) -> str | None:
    return file.origin.folder if file.origin and file.origin.shares_limit else None


class FolderLimit:
    """Each file that has not been read yet counts as one sound record."""

    def __init__(self, files: list[SourceFile], allowed: float) -> None:
        self._allowed = allowed
        self._seen: set[tuple[object, ...]] = set()
        self._bad: Counter[str | None] = Counter()
        self._records: Counter[str | None] = Counter()
        for file in files:
            self._records[_folder(file)] += len(file.members) or 1

    def check(self, blocks: list[Block], receipts: list[BlockReceipt]) -> None:
        for (file, row_groups, *_), receipt in zip(blocks, receipts):
            if (folder := _folder(file)) and (key := (file.url, file.pack, row_groups)) not in self._seen:
                self._seen.add(key)
                self._bad[folder] += receipt.bad_records
                records = receipt.bad_records + receipt.file.document_count
                self._records[folder] += max(0, records - (len(file.members) or 1))
        for folder, bad in self._bad.items():
            if bad / self._records[folder] > self._allowed:
                raise CorpusError(
                    f"{bad:,} of about {self._records[folder]:,} records are bad, more than {self._allowed * 100:g}%",
                    "check text_field, or raise max_bad_fraction; `corpus download` names the files",
                    file=folder,
                )
