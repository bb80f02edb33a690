"""Training from a pushed workspace through a slow server, and the cost of verify=True on a local one."""

import asyncio
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import made_up
from benchmarks.cold import with_checksums
from benchmarks.loaders import LENGTH, ROWS, rates
from benchmarks.measure import ROOT, Data, figure, module
from loader import TokenLoader
from tests.servers.buckets import s3_environment

DELAY, RATE, SECONDS = 0.05, 500_000, 15
SHARDS, TOKENS = 200, 10**7  # In each. The loader keeps no bytes, so a larger data set costs it no more requests.
MARKS = dict.fromkeys(("position_ids", "cu_seqlens", "mask_across_documents"), True)
CASES = {
    "http": {},
    "S3": {},
    "http, with positions and masks": MARKS,
    "http, best_fit": {"packing": "best_fit"},
}


def remote(data: Data) -> None:
    """One rank takes 500,000 tokens a second, in batches of 32 x 2048. A server adds 50 ms to each request."""
    [root] = made_up.workspaces(data, SHARDS, TOKENS)
    command = [sys.executable, "-m", "benchmarks.remote", "serve", with_checksums(root).parent]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().strip()  # type: ignore[union-attr]
            for case in CASES:
                place = f"s3://{root.name}" if case == "S3" else f"{url}/{root.name}"
                env = s3_environment(url) | {"CORPUS_CACHE": str(data.scratch())}
                found = module("remote", "train", place, case, env=env).output
                figure(f"{case}: waiting, after the first batch", found["waits"], "%", most=1)
                figure("  bytes fetched for each that is served, checksums included", found["bytes"], "times", most=2.5)
                figure("  CPU", found["cores"], "cores")
                figure("  opening, and the first batch", found["first"], "s")
                if found["opening_mb"]:
                    figure("  offsets fetched once, to pack", found["opening_mb"], "MB")
        finally:
            server.kill()


def verifying(data: Data) -> None:
    """Batches of 32 x 2048 from a warm page cache, on one core, with and without verify=True."""
    for name, options in {"concat": {}, "best_fit, with positions and masks": {"packing": "best_fit", **MARKS}}.items():
        loaders = [TokenLoader(data.prepared, LENGTH, ROWS, verify=on, **options) for on in (False, True)]
        plain, checked = rates(*map(iter, loaders), batches=512)
        figure(name, plain, "M tokens/s")
        figure("  with verify=True", checked, "M tokens/s")
    sums, shards = (sum(p.stat().st_size for p in data.prepared.glob(f"tokens/*.{s}")) for s in ("sums", "h5"))
    figure("the checksums' size, of the shards'", 100 * sums / shards, "%")


def _train(place: str, case: str) -> None:
    steps, step_seconds = round(SECONDS * RATE / (ROWS * LENGTH)), ROWS * LENGTH / RATE
    started = time.perf_counter()
    loader = TokenLoader(place, LENGTH, ROWS, steps=steps, **CASES[case])
    opening, served = loader.stats()["bytes_fetched"], 0
    for step, _ in enumerate(loader):
        if not step:
            first, cpu = time.perf_counter(), time.process_time()
        served += 2 * ROWS * LENGTH
        time.sleep(step_seconds)
    seconds, stats = time.perf_counter() - first, loader.stats()
    found = {"waits": 100 * stats["wait_seconds"] / seconds, "bytes": (stats["bytes_fetched"] - opening) / served}
    found |= {"cores": (time.process_time() - cpu) / seconds, "first": first - started, "opening_mb": opening / 1e6}
    print(json.dumps(found))


async def _serve(folder: Path) -> None:
    """It answers an S3 client too. A server with threads would take the core that the loader needs."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while head := (await reader.read(65536)).decode():
            method, target, _ = head.split(" ", 2)
            path, span = folder / target[1:].partition("?")[0], re.search(r"(?i)range: bytes=(\d+)-(\d+)", head)
            await asyncio.sleep(DELAY)
            if not path.is_file():
                writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
                continue
            with path.open("rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                start, stop = (int(span[1]), int(span[2]) + 1) if span else (0, size)
                body = os.pread(file.fileno(), stop - start, start) if method == "GET" else b""
            status = f"206 Partial Content\r\nContent-Range: bytes {start}-{stop - 1}/{size}" if span else "200 OK"
            writer.write(f'HTTP/1.1 {status}\r\nETag: "1"\r\nContent-Length: {stop - start}\r\n\r\n'.encode() + body)
        writer.close()

    server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=511)  # As nginx has.
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        asyncio.run(_serve(Path(sys.argv[2])))
    else:
        _train(*sys.argv[2:])
