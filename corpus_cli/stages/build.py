"""Run every stage that is not current."""

from msgspec import Struct

from corpus_cli.core.lock import Lock
from corpus_cli.core.settings import DedupSettings, DownloadSettings, TokenizeSettings
from corpus_cli.core.tasks import SERIAL, Executor, Progress, silent
from corpus_cli.core.workspace import Workspace
from corpus_cli.stages.dedup import dedup
from corpus_cli.stages.download import download
from corpus_cli.stages.tokenize import Tokenized, tokenize


class Recipe(Struct, frozen=True):
    download: DownloadSettings
    dedup: DedupSettings = DedupSettings()
    tokenize: TokenizeSettings = TokenizeSettings()


def recipe_of(lock: Lock) -> Recipe:
    fetch = DownloadSettings(read=lock.download, dedup=lock.dedup is not None)
    return Recipe(fetch, lock.dedup or DedupSettings(), lock.tokenize)


def build(
    workspace: Workspace,
    recipe: Recipe,
    executor: Executor = SERIAL,
    progress: Progress = silent,
    download_executor: Executor | None = None,
) -> Tokenized:
    if lock := workspace.lock:  # Before the hours of work that would end in the same refusal.
        lock.check_settings("download", recipe.download.read)
        lock.check_settings("dedup", recipe.dedup if recipe.download.dedup else None)
        lock.check_settings("tokenize", recipe.tokenize)
    with workspace.writing():
        download(workspace, recipe.download, download_executor or executor, progress)
        if recipe.download.dedup:
            dedup(workspace, recipe.dedup, executor, progress)
        return tokenize(workspace, recipe.tokenize, executor, progress)
