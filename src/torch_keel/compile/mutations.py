"""Changes inputs in place, as the program did before AOTAutograd made its graph functional."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection

from torch_keel.compile.capture import Capture
from torch_keel.compile.formulas import place
from torch_keel.compile.hosts import Host
from torch_keel.compile.jobs import Job, mapped, shifted
from torch_keel.kernels.elementwise import is_copy
from torch_keel.runtime.view import View


def _copied(job: Job, capture: Capture) -> tuple[int, int] | None:
    """The target and the source, if the job copies the whole of one buffer to another, byte for byte."""
    host = Host.of(job) if job.builder and is_copy(job.arguments.get("function")) else None
    if host is None or not host.loads:
        return None
    target, source = host.tail.outputs[0], host.loads[0]
    alike = target.element is source.element and place(target)[1:] == place(source)[1:] and not target.offset
    whole = target.is_dense and target.span == capture.sizes[target.slot] == capture.sizes[source.slot]
    return (target.slot, source.slot) if alike and whole and target.misalignment == source.misalignment else None


def _renamed(old: int, new: int, view: View) -> View:
    return shifted(view, new, 0) if view.slot == old else view


def in_place(capture: Capture, kept: Collection[int]) -> list[Job]:
    """A functional graph changes an input by copying it, changing the copy and copying that back. This undoes it."""
    jobs: dict[int, Job] = dict(enumerate(capture.jobs))
    users = defaultdict(list)
    for position, job in jobs.items():
        for slot in job.slots:
            users[slot].append(position)
    for last in list(jobs):
        given, spare = (_copied(jobs[last], capture) if last in jobs else None) or (0, 0)
        if not given < len(capture.inputs) <= spare or spare in kept or users[spare][-1] != last:
            continue
        first = users[spare][0]
        if first not in jobs or _copied(jobs[first], capture) != (spare, given):
            continue
        if [position for position in users[given] if position >= first] == [first, last]:
            del jobs[first], jobs[last]
            for position in set(users[spare]) & jobs.keys():
                rename = functools.partial(_renamed, spare, given)
                jobs[position] = jobs[position].moved(functools.partial(mapped, on_view=rename))
    return list(jobs.values())
