"""The state of a `DelayedScaling` on the host."""

import numpy as np

from cuquant.core.arrays import FLOAT32
from cuquant.core.options import Update
from cuquant.reference.scales import ONE, capped_quotient


def start(length: int, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.ones((), FLOAT32), np.zeros(length, FLOAT32)


def update(options: Update, multiplier: np.ndarray, history: np.ndarray) -> tuple[()]:
    chosen = history[0] if options.most_recent else history.max()
    history[:] = np.roll(history, -1)
    history[0] = 0
    if chosen > 0:
        multiplier[...] = capped_quotient(options.target, chosen)
    return ()


def scale(options: None, multiplier: np.ndarray) -> tuple[np.ndarray]:
    return (ONE / multiplier,)
