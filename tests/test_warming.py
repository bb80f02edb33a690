"""The threads that build blocks ahead."""

import threading
from itertools import count

from loader.streamed.cache import Cache, CacheEntry
from loader.streamed.warming import Warmer
from tests.streams import wait_for


def test_a_newer_wish_gets_its_threads_while_an_older_one_has_blocks_left(tmp_path):
    def entry(number, work):
        def build(folder, claim):
            claim(1)
            work()
            (folder / "done").touch()

        return CacheEntry(f"{number:032x}", lambda folder: (folder / "done").exists() or None, build)

    begun, both, met = threading.Event(), threading.Barrier(2, timeout=60), []
    warmer = Warmer(Cache(tmp_path, None), lambda: None)
    warmer.want(lambda: (entry(number, begun.set) for number in count(10)), threads=1)
    assert begun.wait(60)
    newer = [entry(0, lambda: None), *(entry(number, lambda: met.append(both.wait())) for number in (1, 2))]
    warmer.want(lambda: iter(newer), threads=2)
    try:
        wait_for(lambda: len(met) == 2)
    finally:
        warmer.close()
    assert sorted(met) == [0, 1]
