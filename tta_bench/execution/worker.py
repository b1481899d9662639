"""Runs model code in a child process, so that a crash costs one cell and the allocator is configured for it alone."""

import errno
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, Concatenate

from tta_bench.core.errors import InputError, WorkerError
from tta_bench.core.files import create_write_error
from tta_bench.core.progress import ProgressCallback
from tta_bench.core.tracing import trace_accesses
from tta_bench.execution.serialization import run_serialized_call, serialize_call, serialize_value

# By default glibc maps and unmaps every large tensor, and a step spends up to half its time in page faults.
# Its small-block caches are off because they pin the gaps between aligned tensors, which fragments the heap.
_MALLOC_SETTINGS = ("mmap_max=0", f"trim_threshold={2**36}", "hugetlb=1", "tcache_count=0", "mxfast=0")
ALLOCATOR = ":".join(f"glibc.malloc.{setting}" for setting in _MALLOC_SETTINGS)

_WRITE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.ENOLCK)


def _send_message(pipe: IO[bytes], message: bytes) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


class Worker:
    """A child process that starts at the first call, and again after a crash."""

    def __init__(self, *, threads: int | None = None, isolated: bool = True) -> None:
        """Configure the worker.

        Args:
            threads: The size of its compute thread pool. None inherits the environment's.
            isolated: If false, calls run in this process.
        """
        self.threads, self.isolated = threads, isolated
        self.process: subprocess.Popen[bytes] | None = None
        self.closed = False

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def close(self) -> None:
        """Kill the process permanently. Another thread that waits in `call` then raises `WorkerError`."""
        self.closed = True
        if process := self.process:
            process.kill()

    def stop(self) -> None:
        """Kill the process. The next call starts another."""
        process, self.process = self.process, None
        if process:
            process.kill()
            with suppress(BrokenPipeError), process:
                pass

    def _start_process(self) -> subprocess.Popen[bytes]:
        tunables = ":".join(filter(None, (ALLOCATOR, os.environ.get("GLIBC_TUNABLES"))))
        # The import system ignores entries that are not strings, such as a `Path`, and so must the child.
        search_path = os.pathsep.join(entry for entry in sys.path if isinstance(entry, str))
        environment = os.environ | {"GLIBC_TUNABLES": tunables, "PYTHONPATH": search_path}
        if self.threads:
            environment["OMP_NUM_THREADS"] = environment["MKL_NUM_THREADS"] = str(self.threads)
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve_requests; serve_requests()"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)

    def call[**Parameters, Result](
        self,
        function: Callable[Concatenate[ProgressCallback, Parameters], Result],
        notify: ProgressCallback,
        *args: Parameters.args,
        **kwargs: Parameters.kwargs,
    ) -> Result:
        """Run `function(notify, *args, **kwargs)` in the worker, and return its result.

        Raises:
            InputError: `function` raised one, or a write failed.
            WorkerError: `function` raised any other exception, or the process died.
        """
        if not self.isolated:
            return _call_with_error_conversion(function, notify, *args, **kwargs)
        request = serialize_call(function, *args, **kwargs)
        process = self.process = self.process or self._start_process()
        assert process.stdin and process.stdout
        if self.closed:
            process.kill()
        try:
            _send_message(process.stdin, request)
            while (reply := pickle.loads(pickle.load(process.stdout)))[0] == "event":
                notify(reply[1])
        except EOFError, BrokenPipeError, pickle.UnpicklingError:
            status = process.wait()
            self.stop()
            cause = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            hint = ", which often means that memory ran out" if status == -9 else ""
            raise WorkerError(f"The worker process {cause}{hint}.") from None
        if reply[0] == "error":
            # An error can leave a CUDA context unusable.
            self.stop()
            raise reply[1]
        result: Result = reply[1]
        return result


def _call_with_error_conversion[Result](function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    try:
        # Traced as a whole, because a plugin may keep what it reads here for a later cell.
        with trace_accesses():
            return function(*args, **kwargs)
    except InputError, WorkerError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, OSError) and error.errno in _WRITE_ERRNOS:
            raise create_write_error(error.filename or "the output directory", error) from error
        if isinstance(error, PermissionError) and error.filename:
            raise InputError(f"Cannot access {error.filename}: {error.strerror}. Check its permissions.") from error
        raise WorkerError(f"{type(error).__name__}: {error}", traceback.format_exc()) from error


def serve_requests() -> None:
    """Run the calls that arrive on standard input until the parent closes it. This is the child's entry point."""
    # Ctrl-C and a scheduler's warnings reach the whole process group. The parent handles them; they fail no cell.
    for name in {"SIGINT", "SIGTERM", "SIGUSR2"} & signal.Signals.__members__.keys():
        signal.signal(signal.Signals[name], signal.SIG_IGN)
    # The pipes move to other descriptors, so that a method's prints go to standard error.
    request_pipe, reply_pipe = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    reply_lock = threading.Lock()

    def receive_requests() -> None:
        try:
            while True:
                requests.put(pickle.load(request_pipe))
        finally:
            os._exit(0)  # The parent has exited, which released its locks.

    def send_reply(kind: str, value: object) -> None:
        message = serialize_value((kind, value))
        with reply_lock:
            _send_message(reply_pipe, message)

    threading.Thread(target=receive_requests, daemon=True).start()
    while True:
        try:
            request = requests.get()
            result = _call_with_error_conversion(run_serialized_call, request, lambda event: send_reply("event", event))
            send_reply("result", result)
        except (InputError, WorkerError) as error:
            send_reply("error", error)
