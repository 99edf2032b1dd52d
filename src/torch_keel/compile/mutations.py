"""Changes inputs in place, as the program did before AOTAutograd made its graph functional."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from torch_keel.compile.anchors import Anchor
from torch_keel.compile.capture import Capture
from torch_keel.compile.formulas import place
from torch_keel.compile.jobs import Job, mapped, shifted
from torch_keel.kernels.general.elementwise import is_copy
from torch_keel.plans.view import View


def _copied(job: Job, capture: Capture) -> tuple[int, int] | None:
    """The target and the source, if the job copies the whole of one buffer to another, byte for byte."""
    anchor = Anchor.of(job) if job.builder and is_copy(job.arguments.get("function")) else None
    if anchor is None or not anchor.loads:
        return None
    target, source = anchor.tail.outputs[0], anchor.loads[0]
    alike = target.element is source.element and place(target)[1:] == place(source)[1:] and not target.offset
    whole = target.is_dense and target.span == capture.sizes[target.slot] == capture.sizes[source.slot]
    return (target.slot, source.slot) if alike and whole and target.misalignment == source.misalignment else None


def in_place(capture: Capture, kept: Collection[int]) -> list[Job]:
    """A functional graph changes an input by copying it, changing the copy and copying that back. This undoes it."""
    jobs, users = capture.jobs, defaultdict(list)
    for position, job in enumerate(jobs):
        for slot in job.slots:
            users[slot].append(position)
    homes: dict[int, int] = {}  # for each copy, its input
    needless = set()
    for last, job in enumerate(jobs):
        given, spare = _copied(job, capture) or (0, 0)
        if not given < len(capture.inputs) <= spare or spare in kept or users[spare][-1] != last:
            continue
        first = users[spare][0]
        is_untouched = [position for position in users[given] if position >= first] == [first, last]
        if is_untouched and _copied(jobs[first], capture) == (spare, given):
            homes[spare] = given
            needless |= {first, last}

    def at_home(view: View) -> View:
        return shifted(view, homes[view.slot], 0) if view.slot in homes else view

    left = (job for position, job in enumerate(jobs) if position not in needless)
    return [job.moved(lambda tree: mapped(tree, at_home)) if homes.keys() & job.slots else job for job in left]
