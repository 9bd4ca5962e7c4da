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
