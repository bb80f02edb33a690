"""The flags of `--executor slurm`, which are the same on every command that has an executor."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, NamedTuple

from typer import Option


def _flag(text: str, default: str | bool = False, **more: Any) -> Any:
    return Option(help=text, show_default=default, **more)


class SlurmFlags(NamedTuple):
    partition: Annotated[str | None, _flag("The partition.", "the cluster's")] = None
    time: Annotated[str | None, _flag("Each job's limit: minutes, or 4:00:00.", "the partition's")] = None
    memory: Annotated[str | None, _flag("Each job's memory, such as 64G.", "the partition's")] = None
    cpus: Annotated[int | None, _flag("Each job's CPUs.", "a whole node's", min=1)] = None
    account: Annotated[str | None, _flag("The account to charge.")] = None
    option: Annotated[list[str] | None, _flag("Any other of sbatch, such as qos=high. Repeatable.")] = None


NO_SLURM = SlurmFlags()


def with_slurm_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer a command's parameter `slurm`, if it has one, as a flag `--slurm-FIELD` for each field."""
    signature = inspect.signature(command)
    if "slurm" not in signature.parameters:
        return command

    @wraps(command)
    def run(**flags: Any) -> None:
        slurm = SlurmFlags(*(flags.pop(f"slurm_{name}") or None for name in SlurmFlags._fields))
        command(**flags, slurm=slurm)

    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "slurm"]
    for name, hint in SlurmFlags.__annotations__.items():
        parameters.append(
            inspect.Parameter(f"slurm_{name}", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)
        )
    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
