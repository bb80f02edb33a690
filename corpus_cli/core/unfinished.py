"""The downloads that began and did not finish. While there is one, the last manifest must not pass for its result."""

from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from corpus_cli.core.files import recall, write_json
from corpus_cli.core.settings import DEFAULT_SUBSET, ReadSettings


class Flags(Struct, frozen=True):
    """What else decides which documents the sources give."""

    read: ReadSettings = ReadSettings()
    limit: int | None = None
    base_url: str | None = None
    by_recipe: bool = False


class Begun(NamedTuple):
    sources: tuple[str, ...] = ()  # Empty if they could not be stored.
    flags: Flags = Flags()


class _Marker(Struct):
    version: int
    subsets: dict[str, tuple[str, ...]]
    flags: dict[str, Flags] = {}


def _path(root: Path) -> Path:
    return root / "manifests" / "download.unfinished"


def unfinished_downloads(root: Path) -> dict[str, Begun]:
    """Each such subset, with what it takes to go on."""
    if not _path(root).exists():
        return {}
    if not (marker := recall(_path(root), _Marker)):  # In version 1 it is empty.
        return {DEFAULT_SUBSET: Begun()}
    return {name: Begun(sources, marker.flags.get(name, Flags())) for name, sources in marker.subsets.items()}


def mark_unfinished(root: Path, subsets: dict[str, Begun]) -> None:
    if subsets:
        sources = {name: begun.sources for name, begun in subsets.items()}
        write_json(_path(root), _Marker(2, sources, {name: begun.flags for name, begun in subsets.items()}))
    else:
        _path(root).unlink(missing_ok=True)
