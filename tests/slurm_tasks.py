"""Tasks that Slurm's nodes import, and a driver for them: `python -m tests.slurm_tasks FOLDER OPTIONS ITEM...`."""

import json
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path

from corpus_cli import CorpusError, Slurm
from corpus_cli.core.tasks import advance
from corpus_cli.executors.slurm import driver


class Optional(str):
    is_optional = True


def task(folder, item):
    """Each try leaves a line in the file of its item. `gated` ones wait for the file `gate`."""
    with (folder / item).open("a") as file:
        print(os.environ["SLURM_JOB_ID"], os.getpid(), file=file)
    advance(3)
    if item == "fatal":
        os.kill(os.getpid(), signal.SIGKILL)
    while item.startswith("help") or (item.startswith("gated") and not (folder / "gate").exists()):
        time.sleep(0.05)
    advance(7)
    return item.upper()


def hurry():
    driver.MIN_ASK_SECONDS = driver.MAX_ASK_SECONDS = 0.3
    driver.POLL_SECONDS = 0.05


def drive(folder, options, *items):
    hurry()
    folder, options = Path(folder), json.loads(options)
    driver.ORPHAN_SECONDS = options.pop("orphan_seconds", 60)
    driver.MAX_FRUITLESS = 2
    items = [Optional(item) if item.startswith("help") else item for item in items]

    def tick(amount):
        with (folder / "work").open("a") as file:
            file.write("." * amount)

    try:
        print(json.dumps(Slurm(folder / "data", **options).map(partial(task, folder), items, tick)))
    except CorpusError as error:
        print(json.dumps(str(error)))


if __name__ == "__main__":
    from tests import slurm_tasks

    slurm_tasks.drive(*sys.argv[1:])
