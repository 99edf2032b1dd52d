"""What is known of the user's kernel that this thread is tracing, beyond the trace itself."""

from __future__ import annotations

import linecache
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.lang.ir import Block, Node
from torch_keel.lang.trace import current
from torch_keel.language._work import MOST_TRIPS, Loop, reached

LEFT_EARLY = "Python left this loop before its end. For `break` or `return`, write `kl.break_if(condition)`"

_local = threading.local()


class Line(NamedTuple):
    """A place in the author's source."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


def mistake(message: str, line: Line) -> k.KernelError:
    source = linecache.getline(*line).strip()
    error = k.KernelError(f"{line}: {message}" + (f"\n    {source}" if source else ""))
    vars(error)["line"] = line
    return error


def is_ours(module: Mapping[str, object]) -> bool:
    """Whether code with these globals is the language's own, and not the author's."""
    return str(module.get("__name__")).partition(".")[0] in ("torch_keel", "torch", "contextlib")


def authors_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back is not None and is_ours(frame.f_globals):
        frame = frame.f_back
    return frame


def authors_line() -> Line:
    frame = authors_frame()
    return Line(frame.f_code.co_filename, frame.f_lineno)


@dataclass(eq=False)
class Scope:
    """A branch or a loop that is being traced."""

    kind: str  # the name of the call that opened it
    line: Line
    controls: list[Node]  # the values that decide which invocations run it, and how often
    meets: bool = False  # whether invocations wait for each other inside


class Extent(NamedTuple):
    """An integer that the host knows at the launch: the size of an argument's axis, or of the grid's."""

    place: int | None  # of the argument. None for the grid
    axis: int | None  # None for an argument that is itself an integer


class Fit(NamedTuple):
    """The claim that an axis is long enough for every index from 0 up to a bound."""

    bound: Extent | int
    size: Extent | int


class Split(NamedTuple):
    """How a `group_range` takes a tensor's last axis. In each round, an invocation has `width` neighbours.

    If the rounds are few, they are written out: the `whole` ones, and then one for the rest, if there is any.
    """

    width: int = 1
    whole: int | None = None
    has_rest: bool = True


@dataclass(eq=False)
class Run:
    """The indices that one invocation takes at a time in a `group_range`. Each `width` of them are neighbours."""

    block: Block
    indices: list[k.Value]
    width: int
    written: set[int] = field(default_factory=set)
    stores: dict[object, Callable[[], None]] = field(default_factory=dict)  # each writes what it has held back


class State:
    """`real` is the type of a float that has met no other. The first trace of a kernel is its `examination`."""

    def __init__(
        self,
        real: k.Type,
        examination: bool,
        position: Sequence[k.Value] | None = None,  # an elementwise function has none
        in_groups: bool = False,
        checked: bool = True,
        fitting: Collection[Fit] = (),  # those that the host has found to hold
    ) -> None:
        self.real, self.examination, self.position = real, examination, position
        self.in_groups, self.checked, self._fitting = in_groups, checked, fitting
        self.fits: set[Fit] = set()  # that would spare the kernel a test
        self.shared_out: set[Extent | int | None] = set()  # the lengths of `group_range` loops
        self.scopes: list[Scope] = []
        self.run: Run | None = None
        self.splits: dict[int, Split] = {}  # by the id of a size
        self.agreed: dict[int, Node] = {}  # values that a workgroup shares, though their sources differ
        self.loops: dict[int, Loop] = {}  # by the id of the loop's node
        self.read: set[int] = set()  # arguments, by their places
        self.written: set[int] = set()
        self.rewritten: set[int] = set()  # those that one iteration of a `group_range` stores to twice
        self.loops_in_runs = False
        self.varies = False  # whether the data can make it end much sooner
        self.adds_floats = False  # with atomics, and so in no fixed order
        self._faults: dict[object, tuple[int, type[Exception], str, Sequence[k.Size]]] = {}
        self._required: dict[int, Block] = {}  # by the id of a condition, where it has been tested
        if position is not None:
            self._fault, self._culprit = k.var(0, k.i32), k.var(0, k.index_type())
            # Iterations that are left. Loops in which invocations meet must all end alike, so they have their own.
            self.trips, self.trips_together = k.var(MOST_TRIPS, k.i32), k.var(MOST_TRIPS, k.i32)

    def require(
        self, holds: k.Value, kind: type[Exception], message: str, *numbers: k.Size, line: Line | None = None
    ) -> None:
        """Has the results raise if a condition fails. The message takes the numbers: an index, and then any sizes.

        In a general kernel the report waits for the end, so that no branch stands between one load and the next.
        """
        if (tested := self._required.get(id(holds))) and tested.open:
            return
        self._required[id(holds)] = current().block
        message = f"{str(line or authors_line()).replace('{', '{{').replace('}', '}}')}: {message}"
        if self.position is None:
            with k.when(~holds):
                k.fault(kind, message, *numbers)
            return
        key = (kind, message, *(id(x) if isinstance(x, k.Value) else x for x in numbers[1:]))
        code, *_ = self._faults.setdefault(key, (len(self._faults) + 1, kind, message, numbers[1:]))
        self._fault.value = k.where(holds, self._fault.value, code)
        if numbers:
            self._culprit.value = k.where(holds, self._culprit.value, k.cast(numbers[0], k.index_type()))

    def is_surely_inside(self, bound: Extent | int | None, size: Extent | int) -> bool:
        """Whether an index from 0 up to the bound needs no test in the kernel."""
        if bound is None:
            return False
        if isinstance(bound, int) and isinstance(size, int):
            return bound <= size
        self.fits.add(fit := Fit(bound, size))
        return fit in self._fitting

    def report(self) -> None:
        if self._faults:
            with k.when((found := self._fault.value) != 0):
                for code, kind, message, sizes in self._faults.values():
                    with k.when(found == code):
                        k.fault(kind, message, self._culprit.value, *sizes)

    def differs(self, values: Collection[Node]) -> bool:
        """Whether the values may differ among the invocations of a workgroup."""
        return any(map(_is_an_invocations_own, reached(values, self.agreed)))

    def require_groups(self, what: str) -> None:
        if self.position is None:
            raise k.KernelError(f"an elementwise function cannot use `{what}`: write a `torch.keel.kernel`")
        if not self.in_groups:
            raise k.KernelError(f"`{what}` needs a workgroup: write `@torch.keel.kernel(group_size=128)`")

    def require_everyone(self, what: str) -> None:
        """A GPU may hang if only some invocations of a workgroup come to a barrier."""
        self.require_groups(what)
        for scope in self.scopes:
            if self.differs(scope.controls):
                raise k.KernelError(
                    f"every invocation of a workgroup must reach `{what}`, but they may part at the `kl.{scope.kind}` "
                    f"of line {scope.line.number}. Move it out of that block"
                )

    def meet(self, what: str) -> None:
        self.require_everyone(what)
        for scope in self.scopes:
            scope.meets = True


def _is_an_invocations_own(node: Node) -> bool:
    return node.op in ("local_id", "atomic", "shared_atomic") or (node.op == "read" and node.detail.space == "private")


def state() -> State:
    found: State | None = getattr(_local, "state", None)
    if found is None:
        raise k.KernelError("the kernel language works only inside a `torch.keel.kernel` or `torch.keel.elementwise`")
    return found


@contextmanager
def tracing(new: State) -> Iterator[None]:
    """Around the call of the author's function. It puts the author's line into the message of any mistake."""
    outer, _local.state = getattr(_local, "state", None), new
    try:
        yield
        if new.scopes:
            raise mistake(LEFT_EARLY, new.scopes[-1].line)
    except k.KernelError as error:
        theirs = [each for each in traceback.walk_tb(error.__traceback__) if not is_ours(each[0].f_globals)]
        if theirs and not hasattr(error, "line"):
            frame, number = theirs[-1]
            error.args = mistake(str(error), Line(frame.f_code.co_filename, number)).args
        raise
    finally:
        _local.state = outer
