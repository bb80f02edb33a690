"""The downloads that began and did not finish. While there is one, the last manifest must not pass for its result."""

from pathlib import Path

from msgspec import Struct

from corpus_cli.core.files import recall, write_json
from corpus_cli.core.settings import DEFAULT_SUBSET


class _Marker(Struct):
    version: int
    subsets: dict[str, tuple[str, ...]]


def _path(root: Path) -> Path:
    return root / "manifests" / "download.unfinished"


def unfinished_downloads(root: Path) -> dict[str, tuple[str, ...]]:
    """Each such subset, with its sources if they could be stored."""
    if not _path(root).exists():
        return {}
    marker = recall(_path(root), _Marker)  # In version 1 it is empty.
    return marker.subsets if marker else {DEFAULT_SUBSET: ()}


def mark_unfinished(root: Path, subsets: dict[str, tuple[str, ...]]) -> None:
    if subsets:
        write_json(_path(root), _Marker(2, subsets))
    else:
        _path(root).unlink(missing_ok=True)
