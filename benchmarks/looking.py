"""Searching a workspace."""

from functools import partial

from benchmarks.measure import CORPUS, Data, best, figure, module, run

PHRASE = "command line"
FILTERS = {
    "never filtered": [],
    "after --mask-pii, which edits some documents": ["--mask-pii"],
    "after --rules fineweb, which edits most": ["--rules", "fineweb"],
}


def find(data: Data) -> None:
    """A search for a phrase with one worker, against a process that only decompresses and parses the same shards."""
    workspaces = {name: data.downloaded() for name in FILTERS}
    for name, flags in FILTERS.items():
        if flags:
            run(*CORPUS, "filter", *flags, "--no-dedup", "--dir", workspaces[name])
    command = (*CORPUS, "find", "--text", PHRASE, "--workers", 1, "--json", "--dir")
    searches = [partial(run, *command, workspace) for workspace in workspaces.values()]
    floor, *ours = best(partial(module, "floors", "read", *data.shards), *searches)
    figure("the floor", floor.cpu, "CPU s")
    for name, search in zip(FILTERS, ours):
        figure(f"corpus find --text, {name}", search.cpu, "CPU s")
        figure("  against the floor", search.cpu / floor.cpu, "times", most=1.5)
        figure("  peak memory", search.mib, "MiB", most=1024)
