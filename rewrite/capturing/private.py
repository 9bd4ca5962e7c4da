"""Every interface of torch that the product uses and torch does not promise to keep.

No other module names one, except in the text of generated files, which import only torch. If one has changed, the
error names it and the version of torch, since going on without it could lose a behaviour of the model in silence.
"""

from __future__ import annotations

import contextlib
import operator
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.fx import Node

from hypergraph.errors import RewriteError


def _changed(name: str) -> RewriteError:
    return RewriteError(
        f"hypergraph-rewrite does not work with torch {torch.__version__}, in which {name} has changed. "
        "Install an earlier torch, or a later hypergraph-rewrite."
    )


def _find(name: str) -> Any:
    """What "module:attribute" names."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise _changed(name.replace(":", ".")) from None


def _attribute(name: str) -> Callable[[Any], Any]:
    get = operator.attrgetter(name)

    def read(owner: Any) -> Any:
        try:
            return get(owner)
        except AttributeError:
            raise _changed(f"{type(owner).__name__}.{name}") from None

    return read


if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
    from torch.utils._pytree import tree_map as tree_map
    from torch.utils._pytree import tree_map_only as tree_map_only
else:
    OpOverload = _find("torch._ops:OpOverload")
    TorchDispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode")
    tree_map = _find("torch.utils._pytree:tree_map")
    tree_map_only = _find("torch.utils._pytree:tree_map_only")

_tree_leaves = _find("torch.utils._pytree:tree_leaves")


def tree_leaves(tree: Any) -> list[Any]:
    """As torch's, which takes a tenth of the time of capturing a loop to see that a tensor is a leaf."""
    return [tree] if isinstance(tree, Tensor) else list(_tree_leaves(tree))


# Operators

schema = _attribute("_schema")
operator_name = _attribute("_opname")
overload_name = _attribute("_overloadname")

NO_OP = _find("torch:ops.aten._assert_tensor_metadata.default")
"""A call that reads a tensor, does nothing, and is never dropped as dead."""


safe_softmax = _find("torch:_safe_softmax")
"""A softmax that gives zeros for a row of −∞."""


CAST = _find("torch:ops.aten._to_copy.default")


def is_composite(op: OpOverload) -> bool:
    """Whether the operator has no kernel of its own, and is made of others."""
    return bool(_attribute("_can_decompose")(op)())


def python_decomposition(op: OpOverload) -> Any:
    return _find("torch._decomp:decomposition_table").get(op)


def custom_operator_body(function: Any) -> Any:
    """The Python function of an operator that `torch.library.custom_op` made, if it has just the one."""
    if not isinstance(function, OpOverload | _OPERATOR_PACKET):
        return None
    name = "::".join(str(function).split(".")[:2])
    definition = _find("torch._library.custom_ops:OPDEFS").get(name)
    return (
        _attribute("_init_fn")(definition) if definition and len(_attribute("_backend_fns")(definition)) == 1 else None
    )


_OPERATOR_PACKET = _find("torch._ops:OpOverloadPacket")


def plain_triton() -> contextlib.AbstractContextManager[None]:
    """Has `torch.library.wrap_triton` give back its kernel as it is."""
    manager: contextlib.AbstractContextManager[None] = _find("torch._library.triton:set_wrap_triton_enabled")(False)
    return manager


class _Dispatched(Exception):
    pass


def first_dispatch(call: Callable[[], Any]) -> tuple[Any, Any, dict[str, Any]] | None:
    """The first operator that a call reaches, with its arguments. It is not run. None if the call is not accepted."""

    class Stop(_find("torch.utils._python_dispatch:TorchDispatchMode")):  # type: ignore[misc]
        def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            raise _Dispatched(op, args, kwargs or {})

    try:
        with Stop():
            call()
    except _Dispatched as stopped:
        return stopped.args
    except (TypeError, ValueError, RuntimeError):
        pass
    return None


# Tensors

version = _attribute("_version")
"""How often a tensor's memory has been written to."""

base = _attribute("_base")
"""The tensor that a view is a view of, or None."""


def storage_identity(x: Tensor) -> int:
    """Unlike an address, this tells apart tensors that have no memory."""
    return int(_attribute("_cdata")(x.untyped_storage()))


def share_storage(x: Tensor, y: Tensor) -> bool:
    return storage_identity(x) == storage_identity(y)


def is_fake(x: object) -> bool:
    """Whether `x` is one of the stand-ins, for a tensor or a size, with which torch traces."""
    return isinstance(x, (_FAKE_TENSOR, torch.SymInt, torch.SymFloat, torch.SymBool))


_FAKE_TENSOR = _find("torch._subclasses:FakeTensor")

# Modules

parameters = _attribute("_parameters")
buffers = _attribute("_buffers")
submodules = _attribute("_modules")
transient_buffers = _attribute("_non_persistent_buffers_set")
forward_hooks = _attribute("_forward_hooks")
forward_pre_hooks = _attribute("_forward_pre_hooks")
forward_hooks_with_kwargs = _attribute("_forward_hooks_with_kwargs")

# A form's module overrides this, to learn that it is moved or converted.
_find("torch.nn:Module._apply")

MODULE_CALL: CodeType = _find("torch.nn:Module._call_impl.__code__")
"""The code that runs a module and its hooks. The module is its local `self`."""

BOOKKEEPING = frozenset({"_parameters", "_buffers", "_flat_weights", "_flat_weight_refs"})
"""The attributes in which modules keep track of their weights, and which change when export puts in stand-ins."""


def tensor_at(root: nn.Module, path: list[str]) -> Tensor | None:
    """A parameter or buffer, even if its name hides a method. A form looks each up on every call, so this is quick."""
    owner: Any = root
    for name in path[:-1]:
        owner = owner._modules.get(name)
        if owner is None:
            return None
    value: Tensor | None = owner._parameters.get(path[-1])
    return owner._buffers.get(path[-1]) if value is None else value


def has_gradient_hooks(x: Tensor) -> bool:
    return bool(_attribute("_backward_hooks")(x))


def has_backward_hooks(module: nn.Module) -> bool:
    """Its own, or those that were registered for all modules."""
    full, legacy = _attribute("_get_backward_hooks")(module)()
    return bool(full or legacy or _attribute("_get_backward_pre_hooks")(module)())


# Tracing


@contextlib.contextmanager
def tracing_flags(value: object) -> Iterator[None]:
    """Have `torch.compiler.is_compiling()` and `is_exporting()` return this value."""
    flags: dict[str, Any] = dict.fromkeys(("_is_compiling_flag", "_is_exporting_flag"), value)
    for name in flags:
        _find(f"torch.compiler:{name}")
    with mock.patch.multiple(torch.compiler, **flags):
        if torch.compiler.is_compiling() is not value or torch.compiler.is_exporting() is not value:
            raise _changed("torch.compiler.is_compiling")
        yield


def fake_mode_of(values: Sequence[Any]) -> Any:
    return _find("torch._guards:detect_fake_mode")(values)


def python_dispatcher() -> contextlib.AbstractContextManager[None]:
    """Has operators use their Python definitions, which unlike those in C++ accept symbolic sizes."""
    manager: contextlib.AbstractContextManager[None] = _find("torch._dispatch.python:enable_python_dispatcher")()
    return manager


def make_fx(function: Callable[..., Any], tracing_mode: str) -> Any:
    return _find("torch.fx.experimental.proxy_tensor:make_fx")(function, tracing_mode=tracing_mode)


def current_tracer() -> Any:
    """What writes the graph of the trace that is under way."""
    return _attribute("tracer")(_find("torch.fx.experimental.proxy_tensor:get_proxy_mode")())


_tracked = _attribute("tensor_tracker")
_TRACKED = _find("torch.fx.experimental.proxy_tensor:_ProxyTensor")
_NO_FUNCTION_MODES = _find("torch._C:DisableTorchFunction")
_NO_DISPATCH_MODES = _find("torch._C:_DisableTorchDispatch")
_is_symbolic = _attribute("_has_symbolic_sizes_strides")


def node_of(tracer: Any, x: Tensor) -> Node | None:
    """The node that stands for a tensor at present, unless the tracer follows its values as well."""
    entry = _tracked(tracer).get(x)
    return entry.proxy.node if entry and entry.constant is None else None


def set_node(tracer: Any, x: Tensor, node: Node) -> None:
    _tracked(tracer)[x] = _TRACKED(torch.fx.Proxy(node, tracer), None)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Calls reach neither the tracer nor the code that works out fake tensors."""
    with _NO_FUNCTION_MODES(), _NO_DISPATCH_MODES():
        yield


def is_plain_fake(x: Any) -> bool:
    """Whether `x` is a fake tensor of which its shape, strides, datatype and device say all."""
    if type(x) is not _FAKE_TENSOR or x.constant is not None or _is_symbolic(x):
        return False
    return x.layout == torch.strided and not x.dtype.is_complex


def fake_tensor(like: Any, memory: Tensor | None, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """A fake tensor with the datatype and device of another, in the memory of a third or else in new memory."""
    if memory is None:
        meta = torch.empty_strided(shape, strides, dtype=like.dtype, device="meta")
    else:
        meta = torch.empty(0, dtype=like.dtype, device="meta").set_(memory.untyped_storage(), offset, shape, strides)
    fake: Tensor = _FAKE_TENSOR(like.fake_mode, meta, like.fake_device)
    return fake


def replacing_flex(attention: Any, mask: Any, blocks: Any) -> contextlib.AbstractContextManager[None]:
    """Have `flex_attention` compile nothing, and call these for its operator and for its helpers that use `vmap`."""
    home = "torch.nn.attention.flex_attention"
    changes = {"flex_attention_hop": attention, "create_mask": mask, "_ordered_to_dense": blocks}
    changes["_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG"] = True
    for name in changes:
        _find(f"{home}:{name}")
    manager: contextlib.AbstractContextManager[None] = mock.patch.multiple(_find(f"{home}:"), **changes)
    return manager


# Symbolic sizes

expression = _attribute("node.expr")
"""The sympy expression of a symbolic number or truth value."""

shape_environment = _attribute("node.shape_env")


@contextlib.contextmanager
def size_tests() -> Iterator[list[Any]]:
    """Gives what torch's code, in Python or C++, finds to be true of symbolic sizes, even if it knew already."""
    node_type = _find("torch.fx.experimental.sym_node:SymNode")
    decide, found = _find("torch.fx.experimental.sym_node:SymNode.guard_bool"), []

    def noted(node: Any, *place: Any) -> Any:
        outcome = decide(node, *place)
        found.append(node.expr if outcome else ~node.expr)
        return outcome

    with mock.patch.object(node_type, "guard_bool", noted):
        yield found


def depends_on_data(size: int | torch.SymInt) -> bool:
    return not isinstance(size, int) and _attribute("node.hint")(size) is None


def example_size(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else int(_attribute("node.hint")(size))
