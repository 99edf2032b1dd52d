"""Turns the addresses in a launch's record into bindings. `lang.bindings` is the kernel's side of this."""

from __future__ import annotations

import functools
import itertools
import struct
from array import array
from collections.abc import Sequence

from torch_keel.drivers.webgpu.child.api import Handle, lib
from torch_keel.drivers.webgpu.child.gathering import Gathering, Piece
from torch_keel.drivers.webgpu.child.gpu import Gpu
from torch_keel.drivers.webgpu.child.memory import Memory
from torch_keel.drivers.webgpu.child.submissions import Submissions
from torch_keel.drivers.webgpu.shader import OWN_BINDINGS, Manifest, completed

_OWN_WORDS = struct.Struct("II")  # see `lang.wgsl.emitter`
_WORD = struct.Struct("Q")
_MASK = 2**64 - 1
Place = tuple["array[int]", int, bool]  # a record or a table, the index of an address in it, and whether it is written


def _picker(offsets: Sequence[int], code: str) -> struct.Struct:
    """Unpacks one field at each of some rising offsets."""
    ends = [0, *(offset + struct.calcsize(code) for offset in offsets)]
    return struct.Struct("=" + "".join(f"{offset - end}x{code}" for offset, end in zip(offsets, ends)))


@functools.lru_cache(maxsize=16384)
def _bound(fields: tuple[int, ...], written: tuple[bool, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """From each operand's address and extent: which binding each has, and each binding's slab.

    A compiler may take it that bindings do not overlap. So two operands share one if they do, and either is written.
    """
    spans = [(start, start + extent) if extent else (0, 0) for start, extent in zip(fields[::2], fields[1::2])]
    leaders = list(range(len(spans)))
    for i, j in itertools.combinations(range(len(spans)), 2):
        if (written[i] or written[j]) and spans[i][0] < spans[j][1] and spans[j][0] < spans[i][1]:
            kept, dropped = sorted((leaders[i], leaders[j]))
            leaders = [kept if each == dropped else each for each in leaders]
    distinct = sorted(set(leaders))
    return tuple(map(distinct.index, leaders)), tuple(spans[i][0] >> 32 for i in distinct)


class Kernel:
    """A kernel's code, and a pipeline for each way in which its launches have shared bindings."""

    def __init__(self, gpu: Gpu, code: str) -> None:
        self._gpu, self._code = gpu, code
        self.manifest = manifest = Manifest.of(code)
        self.may_fault = "1" in manifest.accesses
        self.written = tuple(is_written for _, is_written in manifest.operands)
        self.spans = _picker([offset for offset, _ in manifest.operands], "QQ").unpack_from
        self.pushed = _picker(manifest.words[: manifest.pushed], "4s").unpack_from
        self.rest = _picker(manifest.words[manifest.pushed :], "4s").unpack_from
        self._pipelines: dict[tuple[int, ...], Handle] = {}
        self.pipeline(tuple(manifest.unshared))

    def pipeline(self, sharing: tuple[int, ...]) -> Handle:
        if sharing not in self._pipelines:
            manifest = self.manifest
            source, pushed_bytes = completed(self._code, manifest, sharing), _OWN_WORDS.size + 4 * manifest.pushed
            bindings = OWN_BINDINGS + len(set(sharing))
            self._pipelines[sharing] = self._gpu.pipeline(source, bindings, pushed_bytes, manifest.is_checked)
        return self._pipelines[sharing]

    def close(self) -> None:
        for pipeline in self._pipelines.values():
            lib.wgpuComputePipelineRelease(pipeline)


class Launcher:
    """`bindings` and `largest` are the most slabs that a launch may bind, and the most bytes in one."""

    def __init__(self, memory: Memory, submissions: Submissions, bindings: int, largest: int) -> None:
        self._memory, self._submissions, self._bindings, self._largest = memory, submissions, bindings, largest

    def launch(self, kernel: Kernel, record: bytes, columns: int, rows: int) -> None:
        manifest, submissions = kernel.manifest, self._submissions
        submissions.make_room()
        if manifest.is_indirect:
            record = record[:8] + self._memory.arguments(_WORD.unpack_from(record, 8)[0], manifest.size)[8:]
        if kernel.may_fault:
            record = record[:-8] + _WORD.pack(submissions.report(*_WORD.unpack(record[-8:])))
        if manifest.is_switched:
            return self._launch_switched(kernel, array("Q", record), columns, rows)
        self._dispatch(kernel, record, *_bound(kernel.spans(record), kernel.written), columns, rows)

    def _dispatch(
        self, kernel: Kernel, record: bytes, sharing: tuple[int, ...], slabs: tuple[int, ...], columns: int, rows: int
    ) -> None:
        rest = kernel.rest(record)
        own = _OWN_WORDS.pack(0, self._submissions.note(b"".join(rest)) // 4 if rest else 0)
        pushed = own + b"".join(kernel.pushed(record))
        self._submissions.dispatch(kernel.pipeline(sharing), self._memory.group(slabs), pushed, columns, rows)

    def _launch_switched(self, kernel: Kernel, record: array[int], columns: int, rows: int) -> None:
        manifest, memory, note = kernel.manifest, self._memory, self._submissions.note
        places: list[Place] = [(record, offset // 8, is_written) for offset, is_written in manifest.operands]
        tables = {}
        for offset, row_size, operands in manifest.tables:
            address, count = record[offset // 8 : offset // 8 + 2]
            table = tables[offset // 8] = array("Q", bytes(memory.arguments(address, count * row_size)))
            for field, is_written in operands:
                places += [(table, i, is_written) for i in range(field // 8, len(table), row_size // 8)]
        pages = [self._pages(place, manifest.page_bits) for place in places]
        gathering = Gathering([piece for each in pages for _, _, piece in each], self._bindings, self._largest)
        self._point(places, pages, gathering, bool(manifest.page_bits))
        for index, table in tables.items():
            record[index] = note(table.tobytes())

        # Sizes and counts are powers of two, so that few scratch slabs and few pipelines are ever made.
        sizes = [min(1 << (size - 1).bit_length(), self._largest) for size in gathering.sizes]
        scratch = list(itertools.starmap(memory.scratch, enumerate(sizes)))
        slabs = [*gathering.kept, *scratch] or [0]
        slabs += slabs[-1:] * (min(1 << (len(slabs) - 1).bit_length(), self._bindings) - len(slabs))
        moves = [(piece, (scratch[index] << 32) + at) for piece, index, at in gathering.moves]
        for piece, copy in moves:
            memory.copy(piece.start, copy, piece.end - piece.start)
        self._dispatch(kernel, record.tobytes(), tuple(range(len(slabs))), tuple(slabs), columns, rows)
        for piece, copy in moves:
            if piece.is_written:
                memory.copy(copy, piece.start, piece.end - piece.start)

    def _pages(self, place: Place, bits: int) -> list[tuple[int | None, int, Piece]]:
        """Each page's number, its entry in the page table, and what the operand has of it. One piece has no number."""
        words, index, is_written = place
        start, extent = words[index], words[index + 1 + bool(bits)]
        if not extent:
            return []
        if not bits or words[index + 1] & 1:
            return [(None, 0, Piece(start, start + extent, is_written))]
        last = (start + extent - 1) >> bits
        entries = self._memory.arguments(words[index + 1], 8 * (last + 1)).cast("q")
        return [
            (i, e, Piece(max(start, i << bits) + e, min(start + extent, (i + 1) << bits) + e, is_written))
            for i, e in itertools.islice(enumerate(entries), start >> bits, None)
        ]

    def _point(
        self,
        places: Sequence[Place],
        pages: Sequence[list[tuple[int | None, int, Piece]]],
        gathering: Gathering,
        is_paged: bool,
    ) -> None:
        """Rewrites each address, or else its page table, in terms of the bindings."""
        note = self._submissions.note
        in_one_piece = note(bytes(8)) | 1 if is_paged else 0
        for (words, index, _), each in zip(places, pages):
            first = each[0][0] if each else None
            if first is None:
                words[index] = words[index] + gathering.shift(words[index]) if each else 0
                if is_paged:
                    words[index + 1] = in_one_piece
            else:
                entries = array("q", [entry + gathering.shift(piece.start) for _, entry, piece in each])
                words[index + 1] = note(entries.tobytes()) - 8 * first & _MASK  # the pages before are never looked up
