"""How `build`, `verify` and `prune` reach a stage of the chain without naming it: its module has a `RUNNER`."""

from collections.abc import Callable, Iterable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from corpus_cli.core.chain import Chain
from corpus_cli.core.filter_settings import Filters
from corpus_cli.core.manifest import Manifest, Vouched
from corpus_cli.core.settings import DedupSettings, DownloadSettings, ReadSettings, Settings, TokenizeSettings
from corpus_cli.core.tasks import Executor, Progress
from corpus_cli.core.workspace import Workspace

HEX = "[0-9a-f]"


class Recipe(Struct, frozen=True):
    """The settings of every stage.

    Args:
        download: The default subset's sources and flags. Its `dedup` says whether dedup runs.
        dedup: How duplicates are judged.
        tokenize: The tokenizer and the validation split.
        subsets: The named subsets, in order. With any, `download` needs no sources.
        filter: The `Filters`, or None for none.
    """

    download: DownloadSettings = DownloadSettings()
    dedup: DedupSettings = DedupSettings()
    tokenize: TokenizeSettings = TokenizeSettings()
    subsets: tuple[DownloadSettings, ...] = ()
    filter: Filters | None = None

    @property
    def default_read(self) -> ReadSettings:
        """How the default subset is read. Where there is none, a manifest holds the defaults."""
        return self.download.read if self.download.sources or not self.subsets else ReadSettings()


class Run(NamedTuple):
    workspace: Workspace
    recipe: Recipe
    computing: Executor
    transfers: Executor
    progress: Progress


class Runner(NamedTuple):
    settings: Callable[[Recipe], Settings | None]  # As a lock holds them. None if the recipe leaves the stage out.
    build: Callable[[Run], Any]
    unused: Callable[[Chain], Iterable[Path]]  # The stage's own files that nothing needs now.
    check: Callable[[Chain], None] = lambda chain: None  # For `verify`, on a current stage whose files are intact.
    vouched: Callable[[Chain], list[Vouched]] | None = None  # For `verify`, where the manifest alone cannot say.


def runner(kind: type[Manifest]) -> Runner:
    return import_module(f"corpus_cli.stages.{kind.stage}").RUNNER


def others(folder: Path, pattern: str, stems: set[str]) -> list[Path]:
    """The files that match the pattern, less those whose names, up to the first dot, are among the stems."""
    return [path for path in folder.rglob(pattern) if path.name.partition(".")[0] not in stems]
