import io
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from halluscope import progress
from halluscope.progress import clear_progress, show_activity, track_progress


class TerminalStream(io.StringIO):
    def isatty(self):
        return True


class KernelStream(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.fixture
def no_delay(monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 1e-6)
    monkeypatch.setattr(progress, "_REFRESH_SECONDS", 0)
    monkeypatch.setattr(progress, "_LOG_REFRESH_SECONDS", 0)


def replace_stderr(monkeypatch, stream_class):
    monkeypatch.setattr(sys, "stderr", stream_class())
    return sys.stderr


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def get_visible_line(stream):
    line = ""
    for text in stream.getvalue().split("\r"):
        line = text + line[len(text) :]
    return line.strip()


@pytest.mark.parametrize("stream_class", [io.StringIO, TerminalStream])
def test_fast_operation_writes_nothing(monkeypatch, stream_class):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 600)
    stderr = replace_stderr(monkeypatch, stream_class)
    with show_activity("Outer"):
        for _ in track_progress(range(3), name="Inner"):
            clear_progress()
    assert stderr.getvalue() == ""


def test_slow_activity_is_shown_and_then_erased(monkeypatch, no_delay):
    stderr = replace_stderr(monkeypatch, TerminalStream)
    with show_activity("Loading"):
        wait_until(lambda: get_visible_line(stderr) == "Loading...")
    assert get_visible_line(stderr) == ""


def test_nested_bars_write_no_cursor_movement_to_a_log_file(monkeypatch, no_delay):
    stderr = replace_stderr(monkeypatch, io.StringIO)
    with show_activity("Outer"):
        assert list(track_progress(range(3), name="Inner")) == [0, 1, 2]
    assert "3/3" in stderr.getvalue()
    assert not {"\n", "\x1b"} & set(stderr.getvalue())


def test_clear_progress_erases_a_bar_until_its_next_update(monkeypatch, no_delay):
    stderr = replace_stderr(monkeypatch, TerminalStream)
    with track_progress(name="Scoring", total=5) as bar:
        bar.update()
        assert "1/5" in get_visible_line(stderr)
        clear_progress()
        assert get_visible_line(stderr) == ""
        bar.update()
        assert "2/5" in get_visible_line(stderr)


def test_exception_closes_every_bar(no_delay):
    with pytest.raises(ZeroDivisionError) as error, show_activity("Outer"):
        _ = [1 / x for x in track_progress([1, 0], name="Inner")]
    assert error.traceback and all(bar.disable for bar in progress._bars)
    assert not any(isinstance(thread, threading.Timer) for thread in threading.enumerate())


def test_concurrent_bars_count_independently(no_delay):
    @show_activity("Outer")
    def count_items(total):
        bar = track_progress(range(total), name="Inner")
        for _ in bar:
            clear_progress()
        return bar.n

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_items, range(1, 20))) == list(range(1, 20))


def test_notebook_bar_uses_one_output_that_ends_empty(monkeypatch, no_delay):
    display = pytest.importorskip("IPython.display")
    stderr, messages = replace_stderr(monkeypatch, KernelStream), []
    for method in ("display", "update"):
        monkeypatch.setattr(
            display.DisplayHandle,
            method,
            lambda _, data, raw, method=method: messages.append((method, data["text/plain"])),
        )
    list(track_progress(range(3), name="Scoring"))
    methods, lines = zip(*messages, strict=True)
    assert methods[0] == "display" and set(methods[1:]) == {"update"}
    assert "1/3" in lines[0] and lines[-1] == stderr.getvalue() == ""


@pytest.mark.parametrize("is_disabled", [False, True])
def test_tqdm_disable_suppresses_all_output(is_disabled):
    code = """if True:
        from halluscope import progress
        progress._DELAY_SECONDS = progress._LOG_REFRESH_SECONDS = 1e-9
        with progress.show_activity("Outer"):
            for _ in progress.track_progress(range(3), name="Inner"):
                progress.clear_progress()
    """
    environment = os.environ | {"TQDM_DISABLE": "1" if is_disabled else ""}
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, env=environment)
    assert (process.stderr == b"") == is_disabled
