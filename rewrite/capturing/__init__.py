"""From a PyTorch model to a hypergraph, through `torch.export`."""

from rewrite.capturing.activations import nest_activation
from rewrite.capturing.lock import LOCK
from rewrite.capturing.models import capture, require_drop_in, state_of
from rewrite.capturing.opaque import call_opaque, opaque_source
from rewrite.capturing.signature import Signature

__all__ = [
    "LOCK",
    "Signature",
    "call_opaque",
    "capture",
    "nest_activation",
    "opaque_source",
    "require_drop_in",
    "state_of",
]
