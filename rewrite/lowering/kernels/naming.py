"""A kernel's arrays, and the tiles that it loads from them, under the model's own names."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

from rewrite.lowering.kernels import tiles
from rewrite.lowering.kernels.blocks import stem


def renamer(program: tiles.TileProgram, variables: Mapping[tiles.Buffer, str | None]) -> Callable[[str], str]:
    """It works on the printed text, so that layers which differ only in their names can still share one kernel."""
    stems: dict[tiles.Buffer | tiles.Tile, str] = dict.fromkeys(program.writes, "out")
    stems |= {buffer: stem(variable or "array") for buffer, variable in variables.items()}
    for statement in program.work():
        if isinstance(statement, tiles.Assign) and isinstance(statement.value, tiles.Read):
            stems[statement.tile] = f"{stems.get(statement.value.source, 'loaded')}_tile"
    # Each name keeps its number, which no other has.
    names = {x.name: f"{new}_{x.name.rpartition('_')[2]}" for x, new in stems.items()}
    return lambda text: re.sub(r"\b(array|loaded)_\d+", lambda old: names.get(old[0], old[0]), text)
