"""From the record of a dry run's allocations to its figures. It is csrc/tools/dry_run/ledger.h."""

import bisect
import linecache
import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch_mydev import _C, _device
from torch_mydev._tools.as_cuda import card
from torch_mydev._tools.as_cuda.rules.memory import workspace_size
from torch_mydev._tools.fit import cards
from torch_mydev._tools.fit.report import ROLES

_ENTRY = struct.Struct("10q")
_ALLOCATION, _FREE = 0, 1
_OUTSIDE_BACKWARD, _BACKWARD, _RECOMPUTING = range(3)
_MOST_LINES, _MOST_POINTS = 10, 1200

# The user's file and line, and those of the library that it called.
Sites = tuple[str, int, str, int]


@dataclass(slots=True)
class _Block:
    size: int
    requested: int
    sites: int
    phase: int
    reserved: int  # By the cache, once it had this block.
    born: int  # Places in the ledger.
    died: int
    dies_in_backward: bool = False
    role: str = ""


def analyse(labels: Mapping[tuple[int, int], str], steps: Sequence[int]) -> dict[str, Any]:
    """The figures of the device that comes off worst."""
    entries, sites, guesses = _C.read_ledger()
    blocks, backwards = _blocks_in(entries)
    by_device: defaultdict[int, list[_Block]] = defaultdict(list)
    for key, block in blocks.items():
        block.role = labels.get(key) or _role_of(block, backwards, steps)
        by_device[key[0]].append(block)
    devices = [_figures_of(index, own, sites, steps) for index, own in by_device.items()]
    worst = max(devices, key=lambda d: (d["short_by"], d["peak_reserved"]), default={})
    return worst | {
        "guessed_values": _guesses(g for g in guesses if not g[0]),
        "guessed_sizes": _guesses(g for g in guesses if g[0]),
    }


def _blocks_in(entries: bytes) -> tuple[dict[tuple[int, int], _Block], list[int]]:
    """Also the places at which a backward pass is at work."""
    blocks, backwards, end = {}, [], len(entries) // _ENTRY.size
    for place, entry in enumerate(_ENTRY.iter_unpack(entries)):
        kind, device, serial, size, reserved, phase, sites, requested, _, _ = entry
        if kind == _ALLOCATION:
            blocks[device, serial] = _Block(size, requested, sites, phase, reserved, place, end)
        elif kind == _FREE:
            block = blocks[device, serial]
            block.died, block.dies_in_backward = place, phase != _OUTSIDE_BACKWARD
        if phase != _OUTSIDE_BACKWARD:
            backwards.append(place)
    return blocks, backwards


def _role_of(block: _Block, backwards: Sequence[int], steps: Sequence[int]) -> str:
    def outlives(places: Sequence[int]) -> int:
        return bisect.bisect_right(places, block.died) - bisect.bisect_right(places, block.born)

    assert card.gpu
    is_workspace = block.requested == workspace_size(card.gpu) and not block.dies_in_backward
    if outlives(steps) > 1 or (is_workspace and block.died >= _C.ledger_length()):
        return "other"
    if block.phase == _BACKWARD:
        return "temporaries" if block.dies_in_backward else "gradients"
    is_kept = block.phase == _RECOMPUTING or not backwards or outlives(backwards)
    return "activations" if is_kept else "temporaries"


def _figures_of(
    index: int, blocks: list[_Block], sites: Sequence[Sites], steps: Sequence[int]
) -> dict[str, Any]:
    timeline = _timeline(blocks)
    place, _, *split = max(timeline, key=lambda point: sum(point[2:]))
    reserved, short_by = max(block.reserved for block in blocks), _C.overdraft(index)
    return {
        "device": index,
        "free": _C.allowance(index),
        "short_by": short_by,
        "peak_allocated": sum(split),
        "peak_reserved": reserved,
        "retries": _device.memory_stats(index)["num_alloc_retries"],
        "smallest_gpu": cards.smallest_for(index, sum(split), reserved, short_by > 0),
        "peak_split": dict(zip(ROLES, split, strict=True)),
        "peak_at": _line(sites[next(block.sites for block in blocks if block.born == place)]),
        "lines": _lines((block for block in blocks if block.born <= place < block.died), sites),
        "timeline": timeline,
        "step_ends": list(steps),
    }


def _timeline(blocks: list[_Block]) -> list[list[int]]:
    """Each stretch's highest point: its place in the ledger, what is reserved, and the split."""
    stretch = blocks[-1].born // _MOST_POINTS + 1
    deaths = sorted(blocks, key=lambda block: block.died, reverse=True)
    held, total = dict.fromkeys(ROLES, 0), 0
    points: dict[int, tuple[int, list[int]]] = {}
    for block in blocks:
        while deaths[-1].died < block.born:
            dead = deaths.pop()
            held[dead.role] -= dead.size
            total -= dead.size
        held[block.role] += block.size
        total += block.size
        if total > points.get(block.born // stretch, (0,))[0]:
            points[block.born // stretch] = total, [block.born, block.reserved, *held.values()]
    return [point for _, point in points.values()]


def _lines(blocks: Iterable[_Block], sites: Sequence[Sites]) -> list[dict[str, Any]]:
    """The user's lines that allocated most of these blocks."""
    groups: defaultdict[tuple[str, int], list[_Block]] = defaultdict(list)
    for block in blocks:
        groups[sites[block.sites][:2]].append(block)
    lines: list[dict[str, Any]] = []
    for (file, line), own in groups.items():
        by_role: Counter[str] = Counter()
        within: Counter[tuple[str, int]] = Counter()
        for block in own:
            by_role[block.role] += block.size
            within[sites[block.sites][2:]] += block.size
        inner = [_place(*place) | {"bytes": size} for place, size in within.most_common(3)]
        lines.append(
            _place(file, line)
            | {"bytes": by_role.total(), "split": dict(by_role.most_common())}
            | {"within": [place for place in inner if place["file"]]}
        )
    return sorted(lines, key=lambda line: -line["bytes"])[:_MOST_LINES]


def _guesses(guesses: Iterable[tuple[bool, str, Sites, int]]) -> list[dict[str, Any]]:
    return [
        _line(sites) | {"count": count} | ({"op": op} if op else {})
        for _, op, sites, count in sorted(guesses, key=lambda guess: guess[2])
    ]


def _line(sites: Sites) -> dict[str, Any]:
    return _place(*sites[:2]) | {"within": [_place(*sites[2:])] if sites[2] else []}


def _place(file: str, line: int) -> dict[str, Any]:
    return {"file": file, "line": line, "source": linecache.getline(file, line).strip()}
