"""From a list of URLs to token shards: the Python API of the `corpus` command.

    from corpus_cli import DownloadSettings, Processes, Threads, Workspace, dedup, download, tokenize

    workspace = Workspace("data")
    download(workspace, DownloadSettings(sources=("urls.txt",)), Threads())
    dedup(workspace, executor=Processes())
    print(tokenize(workspace, executor=Processes()).manifest.tokens)

Each name is imported when it is first used, so that the command line and the loader pay only for what they need.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from corpus_cli.core.errors import CorpusError, UsageError
    from corpus_cli.core.filter_settings import Filters, FilterSettings
    from corpus_cli.core.settings import DedupSettings, DownloadSettings, Network, ReadSettings, TokenizeSettings
    from corpus_cli.core.tasks import Step
    from corpus_cli.core.workspace import Workspace
    from corpus_cli.executors import Processes, Ray, Slurm, Threads
    from corpus_cli.recipe import read_recipe
    from corpus_cli.stages.audit import explain
    from corpus_cli.stages.build import Recipe, build, recipe_of
    from corpus_cli.stages.dedup import dedup
    from corpus_cli.stages.download import clear_subset, download, list_sources
    from corpus_cli.stages.export import export
    from corpus_cli.stages.filter import clear_filter, filter
    from corpus_cli.stages.filter.user_code import Document
    from corpus_cli.stages.looking.find import find
    from corpus_cli.stages.looking.show import show
    from corpus_cli.stages.looking.stats import stats
    from corpus_cli.stages.overriding import remove, restore
    from corpus_cli.stages.prune import prune, unnamed_files
    from corpus_cli.stages.pull import pull
    from corpus_cli.stages.push import push
    from corpus_cli.stages.report import report
    from corpus_cli.stages.status import status
    from corpus_cli.stages.tokenize import tokenize
    from corpus_cli.stages.verify import pin, verify

_MODULES = {
    "core.errors": "CorpusError UsageError",
    "core.filter_settings": "FilterSettings Filters",
    "core.settings": "DedupSettings DownloadSettings Network ReadSettings TokenizeSettings",
    "core.tasks": "Step",
    "core.workspace": "Workspace",
    "executors": "Processes Ray Slurm Threads",
    "recipe": "read_recipe",
    "stages.audit": "explain",
    "stages.build": "Recipe build recipe_of",
    "stages.dedup": "dedup",
    "stages.download": "clear_subset download list_sources",
    "stages.export": "export",
    "stages.filter": "clear_filter filter",
    "stages.filter.user_code": "Document",
    "stages.looking.find": "find",
    "stages.looking.show": "show",
    "stages.looking.stats": "stats",
    "stages.overriding": "remove restore",
    "stages.prune": "prune unnamed_files",
    "stages.pull": "pull",
    "stages.push": "push",
    "stages.report": "report",
    "stages.status": "status",
    "stages.tokenize": "tokenize",
    "stages.verify": "pin verify",
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names.split()}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'corpus_cli' has no attribute {name!r}")
    return getattr(import_module(f"corpus_cli.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
