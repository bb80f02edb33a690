"""The one cached task: work that is done once, and whose receipt is checked before it is trusted.

A task's files and its receipt are named by a hash of its inputs. The receipt is written last. Its checksum covers its
values and its own name, so neither an edit nor another task's receipt passes.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from corpus_cli.core.files import fingerprint, recall, write_json

R = TypeVar("R", bound=Struct)
VERSION = 2  # Version 1 had no checksum.


def write_receipt(path: Path, receipt: Struct) -> None:
    fields = {"version": VERSION} | msgspec.json.decode(msgspec.json.encode(receipt))
    write_json(path, fields | {"checksum": fingerprint(path.name, fields)})


def read_receipt(path: Path, kind: type[R], vouched: Callable[[R], object] | None = None) -> R | None:
    """The receipt, or None if it is absent, damaged or edited.

    One without a checksum counts only if `vouched` finds its values in something that has one, such as a manifest.
    """
    if (fields := recall(path, dict[str, Any])) is None:
        return None
    checksum = fields.pop("checksum", None)
    try:
        receipt = msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError:
        return None
    if checksum is None:
        return receipt if vouched and vouched(receipt) else None
    return receipt if checksum == fingerprint(path.name, fields) else None


def cached(
    path: Path,
    kind: type[R],
    make: Callable[[], R],
    is_intact: Callable[[R], object],
    vouched: Callable[[R], object] | None = None,
) -> tuple[R, bool]:
    """A task's receipt, and whether the task had to run. `is_intact` checks the files that a receipt names."""
    receipt = read_receipt(path, kind, vouched)
    if receipt is not None and is_intact(receipt):
        return receipt, False
    write_receipt(path, receipt := make())
    return receipt, True
