"""What each torch operator means, in wires. Importing a module of this package registers its operators."""

from rewrite.capturing.operators import (  # noqa: F401
    complex,
    convolution,
    creation,
    elementwise,
    indexing,
    layers,
    products,
    recurrent,
    reductions,
    views,
)
from rewrite.capturing.operators.complex import translate_call
from rewrite.capturing.operators.registry import Call, Unsupported, bind, functional, operator_name, unbind

__all__ = ["Call", "Unsupported", "bind", "functional", "operator_name", "translate_call", "unbind"]
