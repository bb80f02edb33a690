"""Threads and worker processes, when tasks fail, workers die and the user interrupts."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import pytest

from corpus_cli.core.errors import CorpusError
from corpus_cli.executors import Processes, Threads

pytestmark = pytest.mark.integration


@contextmanager
def running(script):
    """The script, in a process group that ends with the block. Each of its processes holds the pipes open."""
    command, pipes = [sys.executable, "-c", script], {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as parent:
        try:
            yield parent
        finally:
            with suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)


def output_of(script):
    with running(script) as parent:
        output, log = parent.communicate(timeout=120)
    assert (parent.returncode, log) == (0, "")
    return output


def test_workers_do_not_outlive_a_parent_that_is_killed_alone():
    script = """
import os, time
from corpus_cli.executors import Processes
def work(_):
    os.write(1, b"working\\n")
    time.sleep(600)
Processes(2).map(work, [1, 2])
"""
    with running(script) as parent:
        assert [parent.stdout.readline() for _ in range(2)] == ["working\n"] * 2
        parent.kill()
        assert parent.communicate(timeout=120) == ("", "")


def test_a_worker_that_dies_is_an_error_with_advice():
    with pytest.raises(CorpusError, match="fewer --workers"):
        Processes(2).map(os._exit, [1, 1])


def test_a_worker_that_is_killed_halfway_through_its_result_leaves_nobody_waiting():
    script = """
import os, signal
from multiprocessing.connection import Connection
from corpus_cli.core.errors import CorpusError
from corpus_cli.executors import Processes
def send_half(pipe, data):
    os.write(pipe.fileno(), data[: len(data) // 2])
    os.kill(os.getpid(), signal.SIGKILL)
def work(_):
    Connection._send = send_half
    return bytes(1000)
try:
    Processes(2).map(work, [1, 2])
except CorpusError as error:
    print(error)
"""
    assert "fewer --workers" in output_of(script)


def test_ctrl_c_at_any_line_even_while_cleaning_up_leaves_no_worker_and_no_hang():
    script = """
import itertools, os, sys, time
from corpus_cli.executors import Processes
def interrupt_after(lines):
    def trace(frame, event, _):
        nonlocal lines
        if "executors" in frame.f_code.co_filename and os.getpid() == parent:
            if event == "line" and (lines := lines - 1) == 0:
                raise KeyboardInterrupt
            return trace
    return trace
parent = os.getpid()
for lines in itertools.count(1):
    sys.settrace(interrupt_after(lines))
    try:
        Processes(2).map(time.sleep, [600, "an error"])
    except KeyboardInterrupt:
        continue
    except TypeError:
        break
sys.settrace(None)
print(lines)
"""
    assert int(output_of(script)) > 50


def test_ctrl_c_does_not_reach_a_worker_that_is_still_starting():
    script = """
import os, signal
from corpus_cli.executors import Processes
os.register_at_fork(after_in_child=lambda: os.kill(os.getpid(), signal.SIGINT))
print(Processes(2).map(abs, [-1, -2]))
"""
    assert output_of(script) == "[1, 2]\n"


def test_what_tasks_print_is_not_lost():
    script = "from corpus_cli.executors import Processes; Processes(2).map(print, 'abc')"
    assert sorted("".join(output_of(script).split())) == ["a", "b", "c"]


def test_more_workers_than_the_limit_on_open_files_would_allow():
    script = """
import resource
from corpus_cli.executors import Processes
resource.setrlimit(resource.RLIMIT_NOFILE, (32, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
print(sum(Processes(20).map(abs, range(20))))
"""
    assert output_of(script) == "190\n"


def make_lock(raises):
    if raises:
        raise ValueError(threading.Lock())
    return threading.Lock()


@pytest.mark.parametrize(("raises", "words"), [(False, "cannot pickle"), (True, "ValueError")])
def test_a_result_or_an_error_that_cannot_be_pickled_is_named(raises, words):
    with pytest.raises((TypeError, RuntimeError), match=words) as caught:
        Processes(2).map(make_lock, [raises] * 2)
    assert "Traceback" in str(caught.value.__cause__)


@pytest.mark.parametrize("executor", [Threads(3), Processes(2)], ids=["threads", "processes"])
def test_results_keep_their_order_and_a_tasks_error_reaches_the_caller(executor):
    assert executor.map(int, list(map(str, range(50)))) == list(range(50))
    with pytest.raises(ValueError, match="'x'"):
        executor.map(int, ["1", "x", "3"])
