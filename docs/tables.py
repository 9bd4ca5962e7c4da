"""Write the tables of docs/laws.md from the declarations in the source, and the outputs of docs/tour.md."""

from __future__ import annotations

import contextlib
import inspect
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from hypergraph import ops
from hypergraph.definitions import DEFINITIONS
from hypergraph.ops import POINTWISE
from rules.laws import RULES

PAGE = Path(__file__).with_name("laws.md")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *([cell.replace("|", "\\|") for cell in row] for row in rows)]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def tables() -> dict[str, str]:
    families = list(dict.fromkeys(rule.family for rule in RULES))
    rules = sorted(RULES, key=lambda rule: families.index(rule.family))
    kinds = [c for c in vars(ops).values() if isinstance(c, type) and issubclass(c, ops.Op) and hasattr(c, "kind")]
    on = dict.fromkeys(function.on for function in POINTWISE.values())
    return {
        "rules": table(["Family", "Rule", "Says"], [(r.family, r.name, r.statement) for r in rules]),
        "primitives": table(["Operator", "Is"], [(c.__name__, inspect.getdoc(c).splitlines()[0]) for c in kinds]),
        "defined": ", ".join(f"`{name}`" for name in DEFINITIONS) + ".",
        "pointwise": table(
            ["Operands", "Functions"],
            [(kind, ", ".join(f"`{name}`" for name, f in POINTWISE.items() if f.on == kind)) for kind in on],
        ),
    }


def updated(text: str) -> str:
    made = tables()
    return re.sub(r"(?s)<!-- (\w+) -->.*?<!-- end -->", lambda m: f"<!-- {m[1]} -->\n{made[m[1]]}\n<!-- end -->", text)


def with_outputs(text: str) -> str:
    """Run the examples of a page, and put what each prints into the output block after it."""
    names: dict[str, object] = {}

    def run(block: re.Match[str]) -> str:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(block[2], "tour.md", "exec"), names)
        return f"{block[1]}\n\n```text output\n{printed.getvalue()}```" if block[3] else block[0]

    return re.sub(r"(?s)(```python\n(.*?)```)(\n\n```text output\n.*?```)?", run, text)


if __name__ == "__main__":
    tour = PAGE.with_name("tour.md")
    tour.write_text(with_outputs(tour.read_text("utf-8")), "utf-8")
    PAGE.write_text(updated(PAGE.read_text("utf-8")), "utf-8")
