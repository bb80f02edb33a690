"""Batches of columns in a file, with their Python values as they are.

They are pickled. A part's file outlives its command, and a workspace may come from anyone, so reading builds only
the types that records and measures hold, and runs no other code.
"""

import io
import pickle
from collections.abc import Iterator
from typing import Any, BinaryIO
from zoneinfo import ZoneInfo

from isal.isal_zlib import crc32

from corpus_cli.core.errors import CorpusError

_ALLOWED = {  # By package. Arrow gives a time zone from pytz and nanoseconds from pandas, where those are installed.
    "corpus_cli": {"Conversation"},
    "numpy": {"_frombuffer", "_reconstruct", "scalar", "dtype", "ndarray"},
    "datetime": {"date", "time", "datetime", "timedelta", "timezone"},
    "decimal": {"Decimal"},
    "uuid": {"UUID"},
    "zoneinfo": {"ZoneInfo"},
    "pytz": {"_p", "_UTC", "FixedOffset"},
    "pandas": {"_unpickle_timestamp", "_timedelta_unpickle"},
    "pyarrow": {"MonthDayNano"},
}


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # By default a ZoneInfo is pickled through `getattr`, which reading does not allow.
        return (ZoneInfo, (value.key,)) if isinstance(value, ZoneInfo) else NotImplemented


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module.partition(".")[0], ()) or "__main__" in module:
            raise CorpusError(f"a file of measures holds {module}.{name}", "delete the workspace's filter/parts")
        return super().find_class(module, name)


def dumped(batch: Any) -> bytes:
    _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(batch)
    data = buffer.getvalue()
    return b"%d %d\n%b" % (len(data), crc32(data), data)


def loaded(file: BinaryIO, is_own: bool = False) -> Iterator[Any]:
    """The batches from where the file stands. One that `is_own` was written by this process, and may hold anything."""
    while line := file.readline():
        size, checksum = map(int, line.split())
        if crc32(data := file.read(size)) != checksum:
            raise CorpusError("a scratch file did not read back as it was written", "check the workspace's disk")
        yield (pickle.Unpickler if is_own else _Unpickler)(io.BytesIO(data)).load()
