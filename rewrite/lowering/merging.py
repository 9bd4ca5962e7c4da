"""Several generated files as one."""

from __future__ import annotations

import ast
import io
import symtable
import tokenize
from collections.abc import Mapping, Sequence


def merged(sources: Sequence[str], entries: Sequence[str], lead: str) -> str:
    """The `forward` of each file takes its name from `entries`, and `lead` comes first. What they share stands once."""
    imports: dict[str, str] = {}
    defined: dict[str, str] = {}
    docstring = ""
    for source, entry in zip(sources, entries, strict=True):
        statements = _statements(source)
        renamed = {"forward": entry}
        # A definition that reads a renamed one has changed too, so this goes on until nothing does.
        while clashes := [
            name
            for name, text in statements
            if name not in renamed and name in defined and _code(defined[name]) != _code(_renamed(text, renamed))
        ]:
            renamed |= {name: f"{name}_{entry}" for name in clashes}
        for name, text in statements:
            if name == "import":
                imports.setdefault(_code(text), text)
            elif name == "docstring":
                docstring = docstring or text
            elif name == "Model":
                defined.setdefault(name, text)
            else:
                defined.setdefault(renamed.get(name, name), _renamed(text, renamed))
    return "\n\n\n".join([f"{docstring}\n\n" + "\n".join(imports.values()), lead, *defined.values()]) + "\n"


def _code(text: str) -> str:
    """Without its comments, such as a heading above it."""
    return ast.unparse(ast.parse(text))


def _statements(source: str) -> list[tuple[str, str]]:
    """Each statement at the top level, with the comments above it, under the name that it defines."""
    lines, start, found = source.split("\n"), 0, []
    for node in ast.parse(source).body:
        text, start = "\n".join(lines[start : node.end_lineno]).strip("\n"), node.end_lineno or start
        if isinstance(node, ast.Import | ast.ImportFrom):
            found.append(("import", text))
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            found.append((node.name, text))
        elif isinstance(node, ast.Assign):
            found.append((ast.unparse(node.targets[0]), text))
        else:
            found.append((text if found else "docstring", text))
    return found


def _globals(scope: symtable.SymbolTable) -> set[str]:
    own = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global()}
    return own.union(*map(_globals, scope.get_children()))


def _renamed(text: str, names: Mapping[str, str]) -> str:
    """Only the file's own names are changed: not strings, comments, attributes or parameters."""
    used = _globals(symtable.symtable(text, "<generated>", "exec"))
    if not (names := {old: new for old, new in names.items() if old in used}):
        return text
    lines = text.split("\n")
    tokens = list(tokenize.generate_tokens(io.StringIO(text).readline))
    for before, token in reversed(list(zip([None, *tokens], tokens, strict=False))):
        is_member = before is not None and (before.string == "." or (before.string == "def" and before.start[1]))
        if token.type == tokenize.NAME and token.string in names and not is_member:
            (row, left), (_, right) = token.start, token.end
            lines[row - 1] = lines[row - 1][:left] + names[token.string] + lines[row - 1][right:]
    return "\n".join(lines)
