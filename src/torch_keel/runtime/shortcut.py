"""Writes a hot plan's launches out as one straight-line Python function.

It does what `Launcher` does for each quick launch, with the loops unrolled and the constants in place. On a small
model the host is the bottleneck, and this is the part of its time that is ours to save.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch_keel.runtime.plan import Plan, Step
from torch_keel.runtime.stream import Stream

HOT_RUNS = 4  # writing one costs about as much as fifty runs save
_MOST_STEPS = 16


def suits(plan: Plan, stream: Stream, max_groups: int) -> bool:
    settled = all(step.era == stream.era and step.groups <= max_groups for step in plan.steps)
    brief = sum(step.estimate for step in plan.steps) <= stream.pace.budget / 8
    return 0 < len(plan.steps) <= _MOST_STEPS and settled and brief


def _launch(number: int, step: Step, names: dict[str, Any]) -> list[str]:
    block, pipeline = step.block, f"pipeline{number}"
    names[f"pack{number}"], names[pipeline] = block.pack, step.program.pipeline
    values = []
    for place, value in enumerate(block.values):
        names[f"value{number}_{place}"] = value
        values.append(str(value) if type(value) is int else f"value{number}_{place}")
    for place, slot, offset, _ in block.regions:
        values[place] = f"address{slot} + {offset}" if offset else f"address{slot}"
    for place, _, _ in block.late:
        values[place] = f"late{number}_{place}"
    reads = [f"storage{slot}" for slot in step.reads if slot not in step.writes]
    writes = [f"storage{slot}" for slot in step.writes]
    conflicts = [f"{each}.written >= epoch" for each in reads] + [f"{each}.used >= epoch" for each in writes]
    stamps = [f"{each}.used" for each in reads + writes] + [f"{each}.written" for each in writes]
    return [
        f"if {' or '.join(conflicts) or False}:",
        "    stream.barrier() if stream.copying else commands.kernel_barrier()",
        "    stream.epoch = epoch = epoch + 1",
        " = ".join([*stamps, "epoch"]),
        f"if stream.bound is not {pipeline}:",
        f"    commands.bind({pipeline})",
        f"    stream.bound = {pipeline}",
        f"commands.push({block.size}, pack{number}({', '.join(values)}))",
        f"commands.dispatch({step.groups}, 1, 1)",
    ]


def write(plan: Plan) -> Callable[..., bool]:
    """The function gives False, having done nothing, if a storage needs care. It holds for one era of the stream."""
    names: dict[str, Any] = {"estimate": sum(step.estimate for step in plan.steps)}
    slots = sorted({slot for step in plan.steps for slot in (*step.reads, *step.writes)})
    lines = [f"storage{slot} = storages[{slot}]" for slot in slots]
    lines += ["try:", *(f"    address{slot} = storage{slot}.address + offsets[{slot}]" for slot in slots), "    pass"]
    lines += ["except TypeError:", "    return False"]
    for number, step in enumerate(plan.steps):
        for place, source, convert in step.block.late:
            names[f"convert{number}_{place}"] = convert
            lines.append(f"late{number}_{place} = convert{number}_{place}(late[{source}])")
    lines += ["batch, epoch = stream.batch, stream.epoch", "commands = batch.commands"]
    for number, step in enumerate(plan.steps):
        lines += _launch(number, step, names)
    lines += [f"batch.launches += {len(plan.steps) - 1}", "stream.recorded(estimate)", "return True"]
    exec("def shortcut(stream, storages, offsets, late):\n    " + "\n    ".join(lines), names)
    return names.pop("shortcut")  # type: ignore[no-any-return]
