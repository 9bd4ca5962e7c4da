"""Lines of generated Python, and the passes over them that need to know only which names a line uses."""

from __future__ import annotations

import builtins
import itertools
import keyword
import math
import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from hypergraph.index import Atom, Floor, Ix, Symbol, nonnegative, terms_of

_STRING = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_NAME = re.compile(r"(?<![\w.])[A-Za-z_]\w*\b(?!=[^=])")
_LONGEST = 96
_BRACKETS = re.compile(r"\([^()\[\]]*\)|\[[^()\[\]]*\]")


@dataclass
class Line:
    """`targets = text`, or with no targets a statement, which heads `body` if there is one."""

    targets: tuple[str, ...]
    text: str
    comment: str = ""
    body: list[Line] = field(default_factory=list)
    shares: tuple[str, ...] = ()
    """Variables whose memory the targets may share."""
    overwrites: tuple[tuple[str, str], ...] = ()
    """Variables that could hold the result, each with the text that puts it there."""
    effect: bool = False
    """Whether it has to run in its turn on every call, even if nothing uses its targets."""
    host: bool = False
    """Whether it has to stay outside torch.compile."""
    is_view: bool = False
    """Whether it only rearranges a variable, and so reads as well inside the line that uses it."""
    context: str = ""
    """The `with` items that it runs under."""

    @property
    def uses(self) -> list[str]:
        return [*names_in(self.text), *(name for line in self.body for name in line.uses)]

    @property
    def assigns(self) -> list[str]:
        return [*self.targets, *(name for line in self.body for name in line.assigns)]


class Names:
    """Hands out identifiers. Of a hint, which may be any text, only ASCII letters and digits are kept."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken = {*keyword.kwlist, *dir(builtins), *reserved}
        self._counts: dict[str, int] = {}

    def new(self, hint: str) -> str:
        words = re.findall("[A-Za-z0-9]{1,40}", hint)
        while len("_".join(words)) > 48:
            del words[0]
        stem = "_".join(words).lstrip("_0123456789") or "t"
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def names_in(text: str) -> list[str]:
    return _NAME.findall(_STRING.sub("", text))


def quoted(text: str) -> str:
    """A string literal, in ASCII."""
    literal = ascii(text)
    return f'"{literal[1:-1]}"' if '"' not in text else literal


def escaped(text: str) -> str:
    """Any text as part of a comment, in ASCII and on one line."""
    return ascii(text)[1:-1]


def grouped(text: str) -> str:
    """`text`, in brackets unless it binds as tightly as a name."""
    bare, count = _STRING.sub("", text), 1
    while count:
        bare, count = _BRACKETS.subn("", bare)
    return text if re.fullmatch(r"[\w.]*", bare) else f"({text})"


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def tupled(items: Iterable[object]) -> str:
    parts = list(items)
    return f"({parts[0]},)" if len(parts) == 1 else f"({listed(parts)})"


def float_text(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def spell(x: Ix, names: Mapping[Symbol, str], truncating: bool = False) -> str:
    """An index expression as Python, or with `truncating` for a language whose `//` rounds towards zero."""

    def atom(a: Atom) -> str:
        if isinstance(a, Floor):
            top, bottom = (grouped(spell(part, names, truncating)) for part in (a.top, a.bottom))
            if truncating and not nonnegative(a.top):
                if isinstance(a.bottom, int) and -(1 << 20) < a.least < 0:
                    lift = -int(a.least)
                    return f"({grouped(spell(a.top + lift * a.bottom, names, truncating))} // {bottom} - {lift})"
                top = f"({top} - ({top} % {bottom} + {bottom}) % {bottom})"
            return f"({top} // {bottom})"
        assert isinstance(a, Symbol)
        return grouped(names[a])

    text = ""
    for monomial, c in sorted(terms_of(x), key=lambda term: (term[1] < 0, not term[0])):
        factors = [atom(a) for a in monomial]
        if abs(c) != 1 or not factors:
            factors.insert(0, str(abs(c)))
        text += (" - " if c < 0 else " + ") + " * ".join(factors)
    return "0" if not text else text[3:] if text[1] == "+" else "-" + text[3:]


def needed(lines: Sequence[Line], results: Iterable[str], effects: bool = True) -> list[Line]:
    """The lines that the results rest on, and those with effects."""
    live, kept = set(results), []
    for line in reversed(lines):
        if (effects and (line.effect or not line.targets)) or not live.isdisjoint(line.targets):
            kept.append(line)
            live.update(line.uses)
    return kept[::-1]


def overwriting(lines: Sequence[Line], victims: Container[str], condition: str) -> list[Line]:
    """The lines, each working in place where it can overwrite one of `victims` that was made here and is dead.

    They do so if `condition` holds when the code runs.
    """
    last = {name: k for k, line in enumerate(lines) for name in line.uses}
    owners: dict[str, set[str]] = {}
    needed_until: dict[str, dict[str, int]] = {}
    result = []
    for k, line in enumerate(lines):
        for victim, text in line.overwrites:
            memory = owners.get(victim, {victim})
            others = (
                until for owner in memory for name, until in needed_until.get(owner, {}).items() if name != victim
            )
            if victim in victims and memory <= owners.keys() and last[victim] == k and all(n < k for n in others):
                line = replace(line, text=f"{text} if {condition} else {line.text}", is_view=False)
                break
        shared = set().union(*(owners.get(name, {name}) for name in line.shares))
        for name in line.targets:
            owners[name] = {name} | shared
            for owner in owners[name]:
                needed_until.setdefault(owner, {})[name] = last.get(name, -1)
        result.append(line)
    return result


def inlining(lines: Sequence[Line]) -> list[Line]:
    """The lines, with each view that is used once written where it is used, if that stays short."""
    uses = Counter(name for line in lines for name in line.uses)
    kept: dict[int, Line] = {}
    waiting: dict[str, int] = {}
    for k, line in enumerate(lines):
        for name in () if line.body else names_in(line.text):
            view = kept[waiting[name]] if name in waiting else None
            if view and view.context == line.context and len(view.text) + len(line.text) - len(name) <= _LONGEST:
                line = replace(line, text=_substituted(line.text, name, grouped(view.text)))
                del kept[waiting.pop(name)]
        if line.effect or not line.targets:
            waiting.clear()  # A reshape may copy, so it has to come before a write.
        elif line.is_view and uses[line.targets[0]] == 1:
            waiting[line.targets[0]] = k
        kept[k] = line
    return list(kept.values())


def _substituted(text: str, name: str, value: str) -> str:
    return re.sub(f"{_STRING.pattern}|{_NAME.pattern}", lambda found: value if found[0] == name else found[0], text)


def releasing(lines: Sequence[Line], large: set[str]) -> list[Line]:
    """The lines, with a `del` after the last use of each large value that they make."""
    last = {name: k for k, line in enumerate(lines) for name in (*line.uses, *line.assigns)}
    dying: dict[int, list[str]] = {}
    for name in dict.fromkeys(name for line in lines for name in line.targets if name in large):
        dying.setdefault(last[name], []).append(name)
    result = []
    for k, line in enumerate(lines):
        result.append(line)
        if k in dying and not line.text.startswith("return"):
            result.append(Line((), f"del {listed(dying[k])}", context=line.context))
    return result


def render(lines: Iterable[Line], depth: int = 0) -> list[str]:
    rows = []
    for context, group in itertools.groupby(lines, key=lambda line: line.context):
        if context:
            rows.append(f"{'    ' * depth}with {context}:")
        inner = depth + 1 if context else depth
        for line in group:
            text = f"{listed(line.targets)} = {line.text}" if line.targets else line.text
            comment = f"  # {escaped(line.comment)}" if line.comment else ""
            rows += ["    " * inner + text + comment, *render(line.body, inner + 1)]
    return rows
