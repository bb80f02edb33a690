"""Where in a folder or an archive a file was found, and so how it is read."""

from msgspec import Struct

DOCUMENT = "document"  # One document, unless it holds records with the text field.
RECORD = "record"  # A small JSON file in a folder of shards.
SHARD = "shard"  # Read as if it had been named directly.
# How a shard is read where its bytes alone would say otherwise. A manifest stores and hashes it as `reading`.
AS_TEXT = "text"  # JSON or a table, as one document.
AS_FOLDER = "folder"  # An archive, by the rules of folders.
AS_SAMPLES = "samples"  # A WebDataset tar, less the members that --include and --exclude rule out.


class Origin(Struct, frozen=True, forbid_unknown_fields=True):
    folder: str  # Or the glob, as a source spells it.
    path: str  # From the folder. A pack has none, as it holds the paths of its files.
    role: str
    pack: int = 0  # Its number among the folder's packs, from 1.

    @property
    def shares_limit(self) -> bool:
        """Whether the limit on bad records holds over the folder, and not over this file."""
        return self.role != SHARD
