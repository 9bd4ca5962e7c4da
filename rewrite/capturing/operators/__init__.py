"""What each torch operator means, in wires. Importing a module of this package registers its operators."""

from rewrite.capturing.operators import (  # noqa: F401
    bits,
    complex,
    convolution,
    creation,
    elementwise,
    fourier,
    indexing,
    layers,
    products,
    recurrent,
    reductions,
    views,
)
