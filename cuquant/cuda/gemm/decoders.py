"""What the planner must know of each element's `Decoder`, in kernels_cu/matmul/formats/."""

from typing import NamedTuple

from cuquant.core.formats import (
    E2M1,
    E4M3,
    E5M2,
    INTEGER4,
    INTEGER8,
    NF4,
    PLAIN,
    Q4_K,
    Q5_0,
    Q5_K,
    Q6_K,
    Element,
)


class Decoder(NamedTuple):
    instructions: float  # to decode two weights, with x in its stored order
    cheapest_instructions: float  # the same where the decoder picks the order, as in x W
    mma_element: Element | None  # what the 8-bit tensor cores take these codes as, if at all
    can_reorder_x: bool = False  # whether Reader<kReorderedX> takes these codes
    max_mma_tiles: int = 1  # for each warp in x W^T: see formats/packing.cuh
    shared_table_instructions: float | None = None  # to decode by a shared-memory table (NF4)
    high_bits: int = 0  # of each code, which lie outside its chunk: see formats/k_quants.cuh


DECODERS = {
    E2M1: Decoder(4.0, 2.75, E4M3, can_reorder_x=True, max_mma_tiles=2),
    INTEGER4: Decoder(4.0, 2.75, E4M3, can_reorder_x=True, max_mma_tiles=2),
    NF4: Decoder(
        6.0, 5.25, None, can_reorder_x=True, max_mma_tiles=2, shared_table_instructions=3.0
    ),
    INTEGER8: Decoder(5.0, 4.5, INTEGER8),
    E4M3: Decoder(5.0, 4.5, E4M3),
    E5M2: Decoder(5.0, 4.5, E5M2),
    Q4_K: Decoder(2.75, 5.0, None, max_mma_tiles=2),
    Q5_K: Decoder(4.0, 6.0, None, max_mma_tiles=2, high_bits=1),
    Q5_0: Decoder(4.0, 6.0, None, max_mma_tiles=2, high_bits=1),
    Q6_K: Decoder(4.0, 6.0, None, max_mma_tiles=2, high_bits=2),
    PLAIN: Decoder(1.0, 2.0, None),
}
