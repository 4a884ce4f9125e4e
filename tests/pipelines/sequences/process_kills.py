"""Run a function in a forked process that a signal kills at a random point."""

import os
import resource
import signal
import sqlite3
import sys
import threading
import traceback
import warnings

_TIMEOUT_SECONDS = 120
_FILE_EVENTS = ("open", "os.rename", "os.remove", "os.mkdir")
_MAX_EVENT_COUNT = 160
# Limits below one page interrupt the output files, and larger ones the writes of SQLite.
_MAX_FILE_SIZES = (4_000, 50_000, 120_000)


def run_until_killed(function, rng):
    """Call `function` in a child process, and return whether it was killed before it returned."""
    if rng.random() < 0.6:
        install_trigger, limit = _kill_after_events, rng.randrange(_MAX_EVENT_COUNT)
    else:
        install_trigger, limit = _kill_inside_write, rng.randrange(rng.choice(_MAX_FILE_SIZES))
    # Threads that other tests have left are not used by the child.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        process_id = os.fork()
    if process_id == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_TIMEOUT_SECONDS)
            install_trigger(limit)
            function()
            os._exit(0)
        except BaseException:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)  # The traceback must not end as a kill.
            traceback.print_exc()
        finally:
            os._exit(1)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
    assert exit_code in (0, -signal.SIGKILL, -signal.SIGXFSZ), f"The exit code is {exit_code}."
    return exit_code != 0


def _kill_after_events(event_count):
    """Send SIGKILL after `event_count` file operations and SQL statements other than queries."""
    remaining_events = iter(range(event_count))
    thread, connect = threading.current_thread(), sqlite3.connect

    def count_event(is_counted):
        is_counted &= threading.current_thread() is thread
        if is_counted and next(remaining_events, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    def connect_with_trace(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(lambda sql: count_event("SELECT" not in sql))
        return connection

    sqlite3.connect = connect_with_trace
    sys.addaudithook(lambda event, _: count_event(event in _FILE_EVENTS))


def _kill_inside_write(file_size):
    """Make the kernel truncate the first write beyond `file_size` bytes, and kill the process."""
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_size, file_size))
