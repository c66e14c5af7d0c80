"""Plans the activations, as sources for the drivers."""

from cuquant.cuda.params import Struct, struct
from cuquant.formulas import Clamp


def clamped_swiglu(clamp: Clamp) -> Struct:
    activated = struct("ClampedSwish", limit=clamp.limit, alpha=clamp.alpha)
    linear = struct("ClampedLine", limit=clamp.limit, offset=clamp.linear_offset)
    return struct("ClampedSwiglu", activated=activated, linear=linear)
