"""Runs named jobs in a child process, so that a crash or a hang costs one job and becomes its result."""

import json
import queue
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import IO, Any


def _forward(stream: IO[str], lines: "queue.Queue[str | None]") -> None:
    for line in stream:
        if line.startswith("{"):  # drivers print too
            lines.put(line)
    lines.put(None)


def _until_failure(command: Sequence[str], names: Sequence[str], seconds: float) -> Iterator[dict[str, Any]]:
    lines: queue.Queue[str | None] = queue.Queue()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen([*command, *names], stdout=subprocess.PIPE, stderr=errors, text=True) as child,
    ):
        reader = threading.Thread(target=_forward, args=(child.stdout, lines), daemon=True)
        reader.start()
        try:
            for name in names:
                try:
                    line = lines.get(timeout=seconds)
                except queue.Empty:
                    yield {"name": name, "error": f"no result in {seconds:g} s"}
                    return
                if line is None:
                    status = child.wait()
                    errors.seek(0)
                    last = errors.read().strip().rpartition("\n")[2]
                    yield {"name": name, "error": f"the process ended with status {status}. {last}".strip()}
                    return
                yield {"name": name, **json.loads(line)}
            reader.join(10)  # a clean exit saves the compiled kernels
        finally:
            child.kill()
            reader.join()


def results(command: Sequence[str], names: Sequence[str], seconds: float) -> Iterator[dict[str, Any]]:
    """The child is given the names as arguments, and prints a line of JSON for each. A new child follows a failure."""
    done = 0
    while done < len(names):
        for result in _until_failure(command, names[done:], seconds):
            done += 1
            yield result
