"""Seeded choices of options, lengths, shapes and values."""

import math
import random

import ml_dtypes
import numpy as np

from cuquant.core.arrays import FLOAT32

# How often an array may hold so many values. The longest rows that a cluster holds need the last.
BUDGETS = {2**9: 20, 2**12: 35, 2**14: 35, 2**16: 9, 2**18: 0.8, 2**20: 0.2}
RANKS = {0: 1, 1: 8, 2: 50, 3: 30, 4: 8, 5: 2}
LONGEST_SIDE = 4200  # but for one axis, since kernels spend a warp or a block on each short row


class Draws(random.Random):
    def __init__(self, name):
        super().__init__(name)
        self.numpy = np.random.default_rng(self.getrandbits(64))

    def chance(self, probability):
        return self.random() < probability

    def among(self, *options):
        return self.choice(options)

    def weighted(self, weights):
        return self.choices(list(weights), list(weights.values()))[0]

    def length(self, most):
        """Small, or near a power of two or its triple, as the planners' thresholds are."""
        if self.chance(0.01):
            return 0
        if self.chance(0.25):
            return self.randint(1, min(most, 20))
        if self.chance(0.25):
            return self.randint(1, most)
        edge = self.among(2, 2, 2, 3) << self.randrange(max(most.bit_length() - 1, 1))
        step = self.among(0, 0, 0, 0, 1, -1, 8, -8, self.randint(-17, 17))
        return max(min(edge + step, most + most // 8), 1)

    def shape(self, rank, budget, axis=-1):
        """Any axis may be the long one, but `axis` most often is."""
        if rank > 1 and self.chance(0.3):
            return self._narrow_shape(rank, max(budget, 2**13), axis)
        lengths = [1] * rank
        order = self.sample(range(rank), rank)
        if rank and self.chance(0.5):
            order.sort(key=lambda each: each != axis % rank)
        for each in order:
            most = max(budget // max(math.prod(lengths), 1), 1)
            if each != axis % rank:
                most = min(most, LONGEST_SIDE if each == order[0] else self.among(9, 300))
            lengths[each] = self.length(most)
        return tuple(lengths)

    def _narrow_shape(self, rank, budget, axis):
        """Long down `axis`, and about a vector across, which gives blocks their oddest shapes."""
        lengths = [self.among(1, 1, 2, 3) for _ in range(rank)]
        lengths[-2 if axis % rank == rank - 1 else -1] = self.among(1, 2, 7, 8, 8, 8, 9, 16, 24)
        lengths[axis] = 1
        lengths[axis] = max(self.length(budget // math.prod(lengths)) for _ in range(3))
        return tuple(lengths)

    def normal(self, shape, dtype, scale=1.0):
        values = self.numpy.standard_normal(shape, FLOAT32) * FLOAT32.type(scale)
        return np.asarray(values).astype(dtype)

    def values(self, shape, dtype, scale=1.0, spread=3):
        """Rows, columns or single values differ in size by up to 2^spread each way, or repeat."""
        some_axes = [self.among(length, length, 1) for length in shape]
        if self.chance(0.03):
            return np.broadcast_to(self.normal(some_axes, dtype, scale), shape)
        sizes = np.exp2(self.numpy.uniform(-spread, spread, some_axes)).astype(FLOAT32)
        return np.asarray(self.normal(shape, FLOAT32, scale) * sizes).astype(dtype)

    def sprinkled(self, array, *values):
        """A copy with a few of `values` in it, the last place being a likely one."""
        array = np.array(array, order="C")
        for _ in range(self.randint(1, 4) if array.size else 0):
            place = self.among(array.size - 1, *self.choices(range(array.size), k=3))
            array.reshape(-1)[place] = self.choice(values)
        return array

    def any_values(self, shape, dtype):
        """All that a quantizer may meet: any size, stretches of zeros, ties, NaN and infinity."""
        limits = ml_dtypes.finfo(dtype)
        if self.chance(0.05):
            return self.bits(shape, dtype)
        exponent = self.randint(limits.minexp - 8, limits.maxexp - 4) if self.chance(0.15) else 0
        values = self.values(shape, dtype, 2.0**exponent, spread=self.among(0, 3, 8))
        if self.chance(0.1):
            values = np.asarray(np.rint(values.astype(FLOAT32) * 4) / 4).astype(dtype)
        if self.chance(0.15):
            kept = self.numpy.random([self.among(length, 1) for length in shape]) < 0.5
            values = np.where(kept, values, dtype.type(0))
        if self.chance(0.2):
            specials = (np.nan, np.inf, -np.inf, -0.0, limits.max, limits.smallest_subnormal)
            values = self.sprinkled(values, *specials)
        return values

    def bits(self, shape, dtype):
        noise = bytearray(self.numpy.bytes(math.prod(shape) * dtype.itemsize))
        return np.ndarray(shape, dtype, noise)

    def divisor(self, number):
        small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
        return self.among(*small, *(number // each for each in small)) if number else 1
