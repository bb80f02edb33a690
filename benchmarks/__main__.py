"""Run benchmarks by name, and print each figure beside its target."""

import argparse
import compileall
import os
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

from benchmarks import (
    cold,
    compare,
    conversations,
    filter_steps,
    filtering,
    gpu,
    huge_file,
    loaders,
    look_alikes,
    looking,
    many_documents,
    many_shards,
    passages,
    remote,
    same_ids,
    selecting,
    small_files,
    stages,
    steering,
    streaming,
    web,
)
from benchmarks.measure import BUILD, ROOT, Data

OWN = [
    *(stages.download, stages.dedup, stages.tokenize, stages.beside_transformers, stages.scale, same_ids.same_ids),
    *(huge_file.huge_file, small_files.small_files, stages.long_documents, conversations.conversations),
    *(many_documents.millions, look_alikes.look_alikes, passages.passages, compare.widths),
    *(filter_steps.block_list, filter_steps.language_and_masking, looking.find, filtering.new_limit),
    *(loaders.loaders, cold.cold, many_shards.many_shards, loaders.trillion, gpu.gpu, remote.remote, remote.verifying),
    *(steering.steering, selecting.exclusions, selecting.selections, selecting.marks),
    *(streaming.streaming, streaming.first_batch, streaming.limited_cache, streaming.crowded),
]
PEERS = [
    *(compare.loader_peers, compare.streaming_peers, compare.tokenize_peers, compare.dedup_peers),
    *(cold.cold_peers, filtering.filter_peers, web.web_peers),
]
BENCHMARKS = {benchmark.__name__: benchmark for benchmark in OWN + PEERS}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}")
    parser.add_argument("--peers", action="store_true", help="without names, run those that have peers")
    parser.add_argument("--data", type=Path, help='a folder of .jsonl or .jsonl.zst files with "id" and "text"')
    parser.add_argument("--warc", type=Path, help="a folder of WARC files")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"no benchmark {unknown.pop()}; choose from {', '.join(BENCHMARKS)}")
    for package in ("corpus_cli", "loader"):
        compileall.compile_dir(ROOT / package, quiet=1)  # As pip does when it installs them.
    libraries = ", ".join(f"{name} {version(name)}" for name in ("numpy", "numba", "tokenizers", "torch"))
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, {libraries}")
    BUILD.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUILD, prefix="bench-") as work:
        data = Data(arguments.data, Path(work), arguments.warc)
        for benchmark in [BENCHMARKS[name] for name in arguments.names] or (PEERS if arguments.peers else OWN):
            print(f"\n{benchmark.__name__}: {benchmark.__doc__}", flush=True)
            benchmark(data)


main()
