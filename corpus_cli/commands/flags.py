"""The flags that several commands share, and how flags become settings and executors."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec
from typer import Option

from corpus_cli.commands import display
from corpus_cli.commands.slurm_flags import NO_SLURM, SlurmFlags
from corpus_cli.core.errors import as_flag
from corpus_cli.core.settings import Network, Settings, require, require_choice

if TYPE_CHECKING:
    from corpus_cli.core.tasks import Executor
    from corpus_cli.core.workspace import Workspace

S = TypeVar("S", bound=Settings)
DATA = Path("data")
TIMEOUT = Network().timeout

Dir = Annotated[Path, Option("--dir", envvar="CORPUS_DIR", help="The workspace.")]
Json = Annotated[bool, Option("--json", help="Print one JSON summary on stdout.")]
Workers = Annotated[int | None, Option(min=1, max=100_000, help="Tasks at a time.", show_default="the usable cores")]
ExecutorName = Annotated[
    str, Option("--executor", help="local; or ray or slurm, for a cluster on a shared file system.")
]
RayAddress = Annotated[str | None, Option(help="The Ray cluster.", show_default="the one running here")]
SubsetName = Annotated[str | None, Option("--subset", help="Only this subset.")]
LockFile = Annotated[Path | None, Option("--lock", help="Fail on any difference from this lock.")]
Patience = Annotated[float | None, Option(help="Seconds to keep trying through an outage.", show_default="600")]
Timeout = Annotated[float, Option(help="Seconds of silence that count as a stall.")]


def setting(kind: type[Settings], name: str, text: str) -> Any:
    """An option that is None unless it is given, so that a stage keeps its last settings."""
    return Option(help=text, show_default=str(getattr(kind(), name)))


def with_flags(settings: S, **flags: Any) -> S:
    given = {name: value for name, value in flags.items() if value is not None}
    return type(settings)(**(msgspec.structs.asdict(settings) | given))


def remembered(last: S | None, defaults: S, **flags: Any) -> S:
    """The last settings with these flags. It tells of those that stay unasked, which a user may have forgotten."""
    kept = [
        name
        for name, value in flags.items()
        if value is None and last and getattr(last, name) != getattr(defaults, name)
    ]
    if kept:
        display.tell(f"Keeping from the last run: {' '.join(_as_typed(name, getattr(last, name)) for name in kept)}")
    return with_flags(last or defaults, **flags)


def _as_typed(name: str, value: object) -> str:
    if isinstance(value, bool):
        return as_flag(name)
    return " ".join(
        f"{as_flag(name)} {shlex.quote(str(one))}" for one in (value if isinstance(value, tuple) else [value])
    )


def executors(
    workspace: "Workspace", name: str, address: str | None, workers: int | None, slurm: SlurmFlags = NO_SLURM
) -> tuple["Executor", "Executor"]:
    """One executor for computing, and one for transfers."""
    from corpus_cli.executors import Processes, Ray, Slurm, Threads

    require_choice("--executor", name, ("local", "ray", "slurm"))
    require(name == "ray" or not address, "--ray-address goes with --executor ray")
    for field, value in slurm._asdict().items():
        require(name == "slurm" or value is None, f"--slurm-{field} goes with --executor slurm")
    if name == "slurm":
        jobs = Slurm(
            workspace.root,
            slurm.partition,
            slurm.time,
            slurm.memory,
            account=slurm.account,
            cpus=slurm.cpus,
            options=slurm.option or (),
            workers=workers,
            progress=lambda news: display.tell(str(news)),
        )
        return jobs, jobs
    if name == "ray":
        display.reserve_stdout()  # Ray prints the news of a lost node there.
        cluster = Ray(workspace.root, address, workers)
        return cluster, cluster
    return Processes(workers), Threads(workers)
