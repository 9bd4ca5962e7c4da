"""The drop-in module, which runs the generated source itself."""

from __future__ import annotations

import hashlib
import linecache
import sys
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from hypergraph.errors import RewriteError
from hypergraph.graph import Hypergraph
from hypergraph.ops import Table
from rewrite.capturing import Signature, private
from rewrite.capturing.transcript import ambient_autocast
from rewrite.lowering.hooks import Hooks, part
from rewrite.lowering.modes import reads_mode
from rewrite.lowering.original import Original, owner_of
from rewrite.lowering.program import Program
from rewrite.lowering.weights import adopt

_OTHER_AUTOCAST = (
    "this form was made under other autocast settings, so the original model runs in its place. "
    "Call rewrite.optimize inside the same `with torch.autocast(...)`."
)


def load(source: str) -> ModuleType:
    """Run a generated file, once for each text. Triton and tracebacks find its lines in `linecache`."""
    name = f"rewrite_generated_{hashlib.sha256(source.encode()).hexdigest()[:16]}"
    if name not in sys.modules:
        module = ModuleType(name)
        module.__file__ = f"{name}.py"
        linecache.cache[module.__file__] = (len(source), None, source.splitlines(keepends=True), module.__file__)
        try:
            exec(compile(source, module.__file__, "exec", dont_inherit=True), vars(module))
        except ModuleNotFoundError as error:
            raise RewriteError(
                f"this form needs {error.name}, which is not installed. "
                'Run `pip install hypergraph-rewrite[triton]`, or use backend="torch".'
            ) from None
        vars(module)["Refusal"] = RewriteError
        sys.modules[name] = module
    return sys.modules[name]


def _stamp(x: Tensor) -> tuple[int, int]:
    """Changes when a tensor is written to or replaced."""
    return 0 if x.is_inference() else private.version(x), x.data_ptr()


class _Runner:
    """All of a module's own state, in one attribute so that it hides none of the model's names."""

    def __init__(self, graph: Hypergraph, program: Program, model: object, keep: Sequence[str]) -> None:
        original = owner_of(model)
        self.program, self.signature, self.hooks = program, Signature.of(graph), Hooks(graph, keep, original)
        layouts, signature = self.signature.arguments, self.signature
        is_flat = signature.positional == len(layouts) and all(layout == ["tensor"] for layout in layouts)
        self._arity = len(layouts) if is_flat else None
        """How many arguments there are, if all are tensors. The generated code then checks all that there is to."""
        self._returns_as_is = signature.result == ["tensor"] and not (keep or signature.afterwards)
        self.paths = {name: name.split(".") for name in program.weights}
        self.fixed: dict[str, str] = dict(graph.meta.get("fixed", {}))
        self.modes: list[tuple[list[str], bool]] = []
        if isinstance(original, nn.Module) and reads_mode(original):
            self.modes = [(path.split(".") if path else [], m.training) for path, m in original.named_modules()]
            self.modes = self.modes if any(mode != original.training for _, mode in self.modes) else self.modes[:1]
        self.autocast: dict[str, str] = dict(graph.meta.get("autocast", {}))
        self._code = load(program.source)
        self._original = Original(model)
        self.forget()

    def forget(self, *_: object) -> None:
        self._checked: dict[str, tuple[int, int]] = {}
        self._folded: tuple[list[tuple[int, int]], Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_code": None, "_checked": {}, "_folded": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _code=load(state["program"].source))

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for path, mode in self.modes:
            self._check_mode(module, path, mode)
        if self._original.can_run and ambient_autocast() != self.autocast:
            # Autocast changes the datatypes that the model's own code sees, so only that code can follow it.
            if not self.program.is_verbatim:
                warnings.warn(_OTHER_AUTOCAST, stacklevel=2)
            return self._original.run(module, args, kwargs)
        tracing = torch.compiler.is_compiling()
        if self.program.is_verbatim and not (tracing or torch.is_grad_enabled()) and self._original.has_fast_path:
            self.signature.flatten(args, kwargs)
            return self._original.run(module, args, kwargs)
        for name in () if tracing else self.fixed:
            self._check_fixed(module, name)
        # torch.export and `functional_call` swap the weights between calls.
        weights = {name: private.tensor_at(module, path) for name, path in self.paths.items()}
        inputs = args if len(args) == self._arity and not kwargs else self.signature.flatten(args, kwargs)
        options = {"folded": self._fold(weights)} if self.program.folds and not tracing else {}
        results = self._code.forward(weights, *inputs, **options)
        if self._returns_as_is:
            return results
        results = list(results) if isinstance(results, tuple) else [results]
        results = self.hooks.fire(module, results)
        self.signature.store(args, kwargs, inputs, results)
        return self.signature.unflatten(results)

    def _check_mode(self, module: Any, path: list[str], mode: bool) -> None:
        for name in path:
            module = private.submodules(module)[name]
        if module.training != mode:
            made, wanted = ("train", "eval") if mode else ("eval", "train")
            raise RewriteError(
                f"this form was made with {'.'.join(path) or 'the model'} in {made} mode, but it is now in {wanted} "
                f"mode. Call .{made}() on it, or call .{wanted}() on the model and optimise that."
            )

    def _check_fixed(self, module: nn.Module, name: str) -> None:
        value = private.tensor_at(module, name.split("."))
        if value is None or value.is_meta or self._checked.get(name) == _stamp(value):
            return
        data = value.detach().cpu()
        # The buffer may have been converted along with the module.
        widths = [torch.float32, torch.float64, torch.float16] if data.is_floating_point() else [data.dtype]
        if all(Table.of(data.to(dtype).numpy(), "").digest != self.fixed[name] for dtype in widths):
            raise RewriteError(f"this form was made for another value of the buffer {name}. Optimise the model again.")
        self._checked[name] = _stamp(value)

    def _fold(self, weights: dict[str, Any]) -> Any:
        """The work on the weights, or None if it has to be done in this call."""
        values = weights.values()
        if any(not isinstance(x, Tensor) or (torch.is_grad_enabled() and x.requires_grad) for x in values):
            return None
        stamps = [_stamp(x) for x in values]
        if self._folded is None or self._folded[0] != stamps:
            with torch.inference_mode(False), torch.no_grad():
                self._folded = stamps, self._code.fold(weights)
        return self._folded[1]


class Rewritten(nn.Module):
    """A model's parameters and buffers, with generated code in the place of its `forward`."""

    def __init__(self, graph: Hypergraph, program: Program, original: object, keep: Sequence[str] = ()) -> None:
        super().__init__()
        adopt(self, graph, owner_of(original))
        for name in keep:
            part(self, name.partition("@")[0]).kept = True
        self._rewrite_runner = _Runner(graph, program, original, keep)
        self.register_load_state_dict_post_hook(_forget)  # type: ignore[no-untyped-call]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._rewrite_runner(self, args, kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        _forget(self)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]


def _forget(module: Rewritten, *_: object) -> None:
    module._rewrite_runner.forget()
