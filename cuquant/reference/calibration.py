"""The sequential part of calibration on the host, with rows and candidate scales side by side."""

import numpy as np

from cuquant.core.arrays import FLOAT32, UINT8, UINT32
from cuquant.core.formats import E2M1, FORMATS, INT4_ZERO, INTEGER4, NF4, Element
from cuquant.reference.elements import NF4_MIDPOINTS, NF4_VALUES

EXPONENT_BITS = np.uint32(0x7F800000)
# Times a binade, a float whose last place is E2M1's spacing there. Adding it rounds.
E2M1_ANCHOR = np.float32(1.5 * 2**22)


def nearest(element: Element, values: np.ndarray) -> np.ndarray:
    """`elements.nearest` for finite values, in a tenth of its time."""
    if element is INTEGER4:
        return np.rint(values).clip(-INT4_ZERO, INTEGER4.largest)
    if element is NF4:
        is_above = np.less.outer(NF4_MIDPOINTS, values)
        return NF4_VALUES.take(is_above.view(UINT8).sum(axis=0, dtype=UINT8))
    clipped = values.clip(-E2M1.largest, E2M1.largest)
    binades = (clipped.view(UINT32) & EXPONENT_BITS).view(FLOAT32)
    anchors = binades.clip(1, E2M1.largest) * E2M1_ANCHOR
    return (clipped + anchors) - anchors


def sweep(
    format: str,
    values: np.ndarray,
    anchors: np.ndarray | None,
    coupling: np.ndarray | None,
    importance: np.ndarray,
    scales: np.ndarray,
    offsets: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    element, trials = FORMATS[format].element, scales.shape[1:]
    rounded = np.empty((len(values), *trials), FLOAT32)
    errors = np.empty((len(values), rounded[0].size), FLOAT32)
    losses = np.zeros(trials, FLOAT32)
    for column, value in enumerate(values):
        if coupling is not None:
            shares = np.ascontiguousarray(coupling[:column, column])
            value = value + (shares @ errors[:column]).reshape(trials)
        scale = scales[column % len(scales)]
        if offsets is None:
            elements = nearest(element, value / scale)
        else:
            offset = offsets[column % len(offsets)]
            elements = nearest(element, value / scale + offset) - offset
        chosen = np.multiply(elements, scale, out=rounded[column])
        losses += importance[column] * np.square(value - chosen)
        if anchors is not None:
            np.subtract(anchors[column], chosen, out=errors[column].reshape(trials))
    return rounded, losses
