"""What the benchmarks share: their data, timing of whole processes, and figures beside their targets."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import real_text

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build"
CORPUS = (sys.executable, "-m", "corpus_cli")
OLD_TOKENIZERS = {"PYTHONPATH": str(BUILD / "tokenizers-0.23")}
# Linux hands a process's peak memory down through fork and exec, so a small process starts the one that is measured.
_LAUNCH = (
    "import os, sys, json; _, status, use = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0); "
    "print(); print(json.dumps([use.ru_utime + use.ru_stime, use.ru_maxrss])); sys.exit(bool(status))"
)


class Run(NamedTuple):
    cpu: float
    wall: float
    mib: float  # The peak of its largest process.
    output: Any  # The JSON on its last line, if there is any.


def run(*command: object, env: dict[str, str] | None = None) -> Run:
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-S", "-c", _LAUNCH, *map(str, command)],
        capture_output=True,
        text=True,
        cwd=ROOT,
        env=os.environ | (env or {}),
    )
    wall = time.perf_counter() - started
    if done.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    *lines, usage = filter(None, done.stdout.splitlines())
    cpu, peak = json.loads(usage)
    output = json.loads(lines[-1]) if lines and lines[-1].startswith("{") else None
    return Run(cpu, wall, peak / (2**20 if sys.platform == "darwin" else 2**10), output)


def module(name: str, *arguments: object, env: dict[str, str] | None = None) -> Run:
    return run(sys.executable, "-m", f"benchmarks.{name}", *arguments, env=env)


def best(*contenders: Callable[[], Run], rounds: int = 5) -> list[Run]:
    """Each contender's least times and greatest memory. They take turns, so that a busy spell falls on them all."""
    turns = zip(*([contender() for contender in contenders] for _ in range(rounds)))
    return [
        Run(min(r.cpu for r in runs), min(r.wall for r in runs), max(r.mib for r in runs), runs[-1].output)
        for runs in turns
    ]


def figure(name: str, value: float, unit: str = "", *, most: float | None = None, least: float | None = None) -> None:
    target = ""
    if most is not None or least is not None:
        met = value <= most if most is not None else value >= least
        target = f"{f'at most {most:g}' if most is not None else f'at least {least:g}':<16}{'met' if met else 'MISSED'}"
    shown = f"{value:,.0f}" if abs(value) >= 100 or isinstance(value, int) else f"{value:.3g}"
    print(f"  {name:<72}{shown:>11} {unit:<11}{target}".rstrip(), flush=True)


def afresh(stage: str, workspace: Path, *flags: object, env: dict[str, str] | None = None) -> Run:
    """Run dedup or tokenize with none of its earlier work."""
    shutil.rmtree(workspace / {"dedup": "dedup", "tokenize": "tokens"}[stage], ignore_errors=True)
    (workspace / "manifests" / f"{stage}.json").unlink(missing_ok=True)
    return run(*CORPUS, stage, "--dir", workspace, "--json", *flags, env=env)


@dataclass
class Data:
    """The text that is measured on, and what is made from it. All but the text is deleted with `work`."""

    folder: Path | None
    work: Path
    warc: Path | None = None

    @cached_property
    def shards(self) -> list[Path]:
        if not self.folder:
            return real_text.build(BUILD / "real-text")
        found = sorted(path.resolve() for pattern in ("*.jsonl", "*.jsonl.zst") for path in self.folder.glob(pattern))
        if not found:
            raise SystemExit(f'{self.folder} has no .jsonl or .jsonl.zst files, whose records have "id" and "text"')
        return found

    @cached_property
    def tokenizer(self) -> Path:
        from huggingface_hub import snapshot_download, utils

        utils.disable_progress_bars()
        folder = snapshot_download("openai-community/gpt2", allow_patterns=["tokenizer*.json", "config.json"])
        return Path(folder, "tokenizer.json")

    def scratch(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.work))

    def downloaded(self, shards: Sequence[Path] = ()) -> Path:
        workspace = self.scratch()
        run(*CORPUS, "download", *(shards or self.shards), "--no-dedup", "--dir", workspace)
        return workspace

    @cached_property
    def prepared(self) -> Path:
        """A workspace of the text, deduplicated and tokenized. Making it compiles the kernels, if they are new."""
        workspace = self.downloaded()
        afresh("dedup", workspace)
        afresh("tokenize", workspace, "--tokenizer", self.tokenizer)
        return workspace

    def kept(self, workspace: Path) -> list[Path]:
        exported = run(*CORPUS, "export", "--dir", workspace, "--out", self.scratch(), "--json")
        return list(map(Path, exported.output["files"]))
