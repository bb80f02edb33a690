"""The flags that several commands share, and how flags become settings and executors."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec
from typer import Option

from corpus_cli import display
from corpus_cli.core.settings import Settings, require, require_choice

if TYPE_CHECKING:
    from corpus_cli.core.tasks import Executor
    from corpus_cli.core.workspace import Workspace

S = TypeVar("S", bound=Settings)
DATA = Path("data")

Dir = Annotated[Path, Option("--dir", envvar="CORPUS_DIR", help="The workspace.")]
Json = Annotated[bool, Option("--json", help="Print one JSON summary on stdout.")]
Workers = Annotated[int | None, Option(min=1, max=100_000, help="Tasks at a time.", show_default="the usable cores")]
ExecutorName = Annotated[str, Option("--executor", help="local, or ray for a cluster on a shared file system.")]
RayAddress = Annotated[str | None, Option(help="The Ray cluster.", show_default="the one running here")]
LockFile = Annotated[Path | None, Option("--lock", help="Fail on any difference from this lock.")]


def setting(kind: type[Settings], name: str, text: str) -> Any:
    """An option that is None unless it is given, so that a stage keeps its last settings."""
    return Option(help=text, show_default=str(getattr(kind(), name)))


def with_flags(settings: S, **flags: Any) -> S:
    given = {name: value for name, value in flags.items() if value is not None}
    return type(settings)(**(msgspec.structs.asdict(settings) | given))


def executors(
    workspace: "Workspace", name: str, address: str | None, workers: int | None
) -> tuple["Executor", "Executor"]:
    """One executor for computing, and one for transfers."""
    from corpus_cli.executors import Processes, Ray, Threads

    require_choice("--executor", name, ("local", "ray"))
    require(name == "ray" or not address, "--ray-address goes with --executor ray")
    if name == "ray":
        display.reserve_stdout()  # Ray prints the news of a lost node there.
        cluster = Ray(workspace.root, address, workers)
        return cluster, cluster
    return Processes(workers), Threads(workers)
