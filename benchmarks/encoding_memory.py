"""The memory that encoding one large document takes, as a multiple of its size: engines.MEMORY_MULTIPLES.

python -m benchmarks.encoding_memory TOKENIZER [ENGINE [MEGABYTES [EOS]]]
"""

import multiprocessing
import re
import sys
import tempfile
from pathlib import Path

from corpus_cli.core import engines
from corpus_cli.core.vocabulary import find_vocabulary

TEXTS = {
    "prose": (Path(__file__).parents[1] / "docs/architecture.md").read_text().encode("ascii", "ignore").decode(),
    "Chinese": "明天早上七点，我们去公园散步。",
    "digits": "1,2,3,",
    "one word": "acgttgca",
}


def status():
    return {
        name: int(kib) << 10 for name, kib in re.findall(r"(Vm\w+):\s+(\d+)", Path("/proc/self/status").read_text())
    }


def measure(encode, kind, size):
    text = TEXTS[kind] * (size // len(TEXTS[kind].encode()))
    before = status()
    encode([text], [1])
    after = status()
    resident, mapped = after["VmHWM"] - before["VmRSS"], after["VmPeak"] - before["VmSize"]
    print(f"{kind:>8}: {resident / size:.0f} times resident, {mapped / size:.0f} times in address space", flush=True)


def main(tokenizer, engine="tokenizers", megabytes="16", eos=None):
    engines.set_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        encode = engines.encoder(Path(folder), find_vocabulary(tokenizer, eos, None, Path(folder)), engine, "sample")
        if engine == "gigatoken":
            encode(["It is loaded by its first use."], [1])
        for kind in TEXTS:  # Each in a child, as a process's peaks never fall.
            arguments = encode, kind, int(megabytes) * 10**6
            (child := multiprocessing.get_context("fork").Process(target=measure, args=arguments)).start()
            child.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
