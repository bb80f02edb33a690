"""Closing a loader, and forking beside one."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

from corpus_cli.core.files import locked
from loader import CorpusError, TokenLoader
from tests.streams import FORK, SHARDS, SPLIT, publish, row_ids, stream, take, wait_for
from tests.support import prepare, prose, write_shards

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


def in_child(task):
    ours, theirs = FORK.Pipe()

    def run():
        try:
            theirs.send(task())
        except CorpusError as error:
            theirs.send(str(error))

    (child := FORK.Process(target=run)).start()
    try:
        assert ours.poll(60), "the child hangs"
        return ours.recv()
    finally:
        child.kill()
        child.join()


def next_rows(batches, count):
    return np.array([row_ids(batch) for batch in islice(batches, count)])


@pytest.mark.parametrize("same_loop", [True, False])
def test_a_forked_child_of_a_loader_with_a_device_goes_on_with_the_same_batches(tmp_path, same_loop):
    root = prepare(tmp_path, [prose(0, 20)])
    expected, loader = take(TokenLoader(root, 32, 4), 600), TokenLoader(root, 32, 4, device="cpu")
    next(batches := iter(loader))
    assert np.array_equal(in_child(lambda: next_rows(batches if same_loop else loader, 599)), expected[1:])
    assert np.array_equal(next_rows(batches, 599), expected[1:])


def test_a_forked_child_of_a_streaming_loader_is_told_the_way_out_and_leaves_the_parents_blocks_held(tmp_path):
    write_shards(tmp_path / "raw", SHARDS[:2])
    expected, loader = take(stream(tmp_path / "raw", tmp_path), 400), stream(tmp_path / "raw", tmp_path)
    next(batches := iter(loader))
    for task in (lambda: next_rows(batches, 399), lambda: (loader.close(), loader.seek(0))):
        assert "forked while the loader was streaming" in in_child(task)

    def resumed():
        (own := stream(tmp_path / "raw", tmp_path)).load_state_dict(loader.state_dict())
        return take(own, 399)

    assert np.array_equal(in_child(resumed), expected[1:])
    assert np.array_equal(next_rows(batches, 9), expected[1:10])
    loader.close()
    assert np.array_equal(in_child(lambda: take(loader, 390)), expected[10:])


def test_a_forked_child_does_not_release_its_parents_lock(tmp_path):
    (held := locked(tmp_path / "lock")).__enter__()
    in_child(lambda: held.__exit__(None, None, None))
    with pytest.raises(BlockingIOError), locked(tmp_path / "lock", wait=False):
        pass
    held.__exit__(None, None, None)


def test_close_from_another_thread_ends_the_threads_and_the_loop_that_waits_on_a_stalled_server(hub, tmp_path):
    publish(hub)
    stalled, released = threading.Event(), threading.Event()
    hub.interfere = lambda exchange, kind: kind == "cdn" and (stalled.set() or released.wait(120))
    loader = stream(SPLIT, tmp_path, timeout=1, retries=1000)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(take, loader, 1)
        try:
            wait_for(stalled.is_set)
            loader.close()
            assert [thread for thread in threading.enumerate() if thread.name.startswith("corpus-")] == []
            with pytest.raises(CorpusError, match="was closed while a loop waited"):
                waiting.result()
        finally:
            hub.interfere = None
            released.set()
    assert np.array_equal(take(loader, 50), take(stream(SPLIT, tmp_path / "sound"), 50))


def test_a_name_that_is_no_device_gets_the_names_that_are(tmp_path):
    root = prepare(tmp_path, [prose(0, 20)])
    with pytest.raises(ValueError, match=r"device='gpu' names no device.*cuda:1"):
        TokenLoader(root, 32, 4, device="gpu")
