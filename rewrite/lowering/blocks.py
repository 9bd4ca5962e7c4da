"""The last step in writing a block of lines: working in place or compiling, and freeing what is dead."""

from __future__ import annotations

from collections.abc import Sequence

from rewrite.lowering.code import Line, inlining, listed, needed, overwriting, releasing
from rewrite.lowering.writer import Writer

_WORTH_DELETING, _WORTH_REUSING = 1 << 9, 1 << 16
"""The numbers of entries from which a dead value is deleted at once, and from which its memory is used again."""


def finished(w: Writer, lines: Sequence[Line], level: int, reuse: bool = True, in_tiles: bool = False) -> list[Line]:
    """`lines` must end with whatever uses their results. With `reuse`, they overwrite dead values if `in_place`."""
    lines = needed(lines, ())
    if w.compiled:
        lines = _compiled(w, lines, level)
    elif reuse:
        victims = w.owned if in_tiles else _larger(w, lines, _WORTH_REUSING)
        lines = inlining(overwriting(lines, victims, "in_place"))
    return releasing(lines, _larger(w, lines, _WORTH_DELETING))


def _larger(w: Writer, lines: Sequence[Line], count: int) -> set[str]:
    return {name for line in lines for name in line.targets if w.counts.get(name, 0) >= count}


def _compiled(w: Writer, lines: Sequence[Line], level: int) -> list[Line]:
    """Each longest run of plain tensor code becomes a function under torch.compile.

    What uses a loop counter stays outside, so that one compilation serves every tile.
    """
    last = {name: k for k, line in enumerate(lines) for name in line.uses}
    result: list[Line] = []
    run: list[Line] = []
    made: set[str] = set()
    for k, line in enumerate(lines):
        fixed = line.effect or not line.targets
        if not (fixed or line.host or not w.starts.isdisjoint(line.uses)):
            run.append(line)
            made.update(line.targets)
            continue
        if run and (fixed or not made.isdisjoint(line.uses)):
            result += _call(w, run, [name for x in run for name in x.targets if last.get(name, -1) >= k], level)
            run, made = [], set()
        result.append(line)
    return result


def _call(w: Writer, run: Sequence[Line], results: Sequence[str], level: int) -> Sequence[Line]:
    if sum(name in w.owned for line in run for name in line.targets) < 2:
        return run
    name, parameters = w.names.new("fused"), w.captured(run, level)
    w.define(name, parameters, [*run, Line((), f"return {listed(results)}")], "@torch.compile")
    return [Line(tuple(results), f"{name}({listed(parameters)})")]
