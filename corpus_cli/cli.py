"""The `corpus` command: its subcommands, and how their failures become messages and exit statuses."""

import errno
import gc
import os
import sys
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

import corpus_cli
from corpus_cli.commands import display, download, filter, looking, making, overriding, sharing, tending
from corpus_cli.commands.help import Command, Commands
from corpus_cli.commands.interrupts import interrupts_restored, stop_on_signals
from corpus_cli.commands.slurm_flags import with_slurm_flags
from corpus_cli.core.errors import CorpusError, UsageError
from corpus_cli.core.files import DISK_FULL


def _guarded(function: Callable[..., None]) -> Callable[..., None]:
    @wraps(function)
    def run(**flags: Any) -> None:
        try:
            with interrupts_restored():
                return function(**flags)
        except (KeyboardInterrupt, typer.Abort):
            message, status = "Interrupted. Finished work is saved: run the same command again to go on.", 130
        except CorpusError as error:
            message, status = f"Error: {error}", 2 if isinstance(error, UsageError) else 1
        except MemoryError:
            message, status = "Error: out of memory; run the same command again with fewer --workers", 1
        except BrokenPipeError:
            raise
        except OSError as error:
            message, status = f"Error: {error.filename or flags['dir']}: {error.strerror or error}", 1
            if error.errno in DISK_FULL:
                message += ". The disk is full. Nothing is lost: free some space, and run the same command again"
            elif error.errno == errno.EROFS:
                message += "; this command writes there, so name a folder on another disk, or work on a copy"
        display.tell(message)
        if flags["as_json"]:
            display.result(True, {"error": message.removeprefix("Error: ")}, "")
        raise typer.Exit(status)

    return run


_PANELS: dict[str, list[Any]] = {
    "Make a data set": [download.download, filter.filter, making.dedup, making.tokenize, making.build, making.export],
    "Look after it": [tending.status, tending.verify, tending.pin, tending.prune],
    "Look into it": [looking.show, looking.find, looking.stats, looking.explain, tending.report],
    "Hand it on": [sharing.push, sharing.pull],
    "Overrule it": [overriding.restore, overriding.remove],
}


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"corpus {corpus_cli.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def make_app(wanted: str = "") -> typer.Typer:
    """With the name of a command, it has that one alone: typer takes some milliseconds to read the flags of each."""
    app = typer.Typer(
        cls=Commands,
        callback=_options,
        help="From a list of URLs to token shards: download, filter, dedup, tokenize. Run a command again to go on.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    every = [(panel, command) for panel, commands in _PANELS.items() for command in commands]
    named = [(panel, command) for panel, command in every if command.__name__ == wanted]
    for panel, command in named or every:
        app.command(cls=Command, rich_help_panel=panel)(_guarded(with_slurm_flags(command)))
    return app


def __getattr__(name: str) -> typer.Typer:
    """`app` has every command, for a program that imports it. It is made on first use, so `main` does not pay."""
    if name != "app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    app = globals()["app"] = make_app()
    return app


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Nothing here uses BLAS, whose threads spin at start-up.
    stop_on_signals()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.set_threshold(200_000)  # Imports make many objects and no garbage.
    try:
        make_app(*sys.argv[1:2])(prog_name="corpus")
    finally:
        gc.freeze()  # Nor is there any to look for on the way out.
