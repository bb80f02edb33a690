"""What commit 89995a6 stored, and the runs whose batches it hashed. Every later release must open it all.

The files here never change. `make.py` made them, with that commit on PYTHONPATH.
"""

import hashlib
from itertools import islice

from loader import Source


def loaders(folder):
    """The arguments of each TokenLoader whose state is stored."""
    data, common = folder / "workspace", {"context_length": 32, "global_batch_size": 8, "seed": 3}
    three = {"a": Source(data, 0.6), "b": Source(data, 0.39), "c": Source(data, 0.01)}
    capped = three | {"b": Source(data, 0.39, max_epochs=1, on_exhausted="redistribute")}
    phases = {step: {"a": 0.6 + step / 100} for step in range(1, 60)}
    raw = {"raw": Source(folder / "sources/shards", 0.7), "data": Source(data, 0.3)}
    streamed = {"cache_dir": folder / "cache", "shuffle_window": 2, "block_size": 2000}
    return {
        "prepared": {"sources": data, **common},
        "mixed": {"sources": three, "packing": "best_fit", "position_ids": True, **common},
        "capped": {"sources": capped, **common},
        "phased": {"sources": three, "phases": phases, **common},
        "remixed": {"sources": three | {"a": Source(data, 0.2)}, **common},
        "streamed": {"sources": raw, **streamed, **common},
    }


def digest(batches, count=300):
    found = hashlib.sha256()
    for batch in islice(batches, count):
        for tensor in [batch[name] for name in sorted(batch)] if isinstance(batch, dict) else batch:
            found.update(tensor.contiguous().numpy().tobytes())
    return found.hexdigest()


def write_many_files(folder):
    """More files than a later release leaves unpacked."""
    folder.mkdir()
    for number in range(260):
        (folder / f"{number:03}.txt").write_text(f"Note {number} says {number**3} and then {number % 7} things more.\n")
