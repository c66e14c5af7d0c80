"""The tensors of Qwen3.5's linear attention, whose value heads llama.cpp puts in another order.

transformers keeps together the value heads that share a key head. A file has the first value head
of each key head, then the second of each, and so on.
"""

from functools import partial
from typing import Any

import numpy as np

from cuquant.checkpoints.files.stored import Entry
from cuquant.checkpoints.layouts import act_order
from cuquant.core.arrays import INT32


def regrouped(entry: Entry, leaf: str, config: Any) -> Entry:
    """`leaf` is the tensor's name within the module, without `.weight`."""
    heads = np.arange(config.linear_num_value_heads).reshape(-1, config.linear_num_key_heads).T
    if leaf == "A_log":  # the file has the rate itself
        return entry._replace(read=lambda: np.log(-np.asarray(entry.read()))[heads.ravel()])
    if leaf == "norm" or heads.shape[1] == 1:
        return entry
    size = 1 if leaf in ("dt_bias", "in_proj_a", "in_proj_b") else config.linear_value_head_dim
    order = (heads.reshape(-1, 1) * size + np.arange(size)).ravel()
    if leaf == "out_proj":
        read = act_order.Reader(partial(_by_columns, entry, order))
        return entry._replace(read=read, sample_row=None)
    start = entry.shape[0] - len(order)  # the values may follow queries and keys
    rows = np.concatenate([np.arange(start), start + order])
    return entry._replace(read=lambda: entry.read()[rows])


def _by_columns(entry: Entry, order: np.ndarray) -> act_order.Sorted:
    """Moving columns would cut blocks, so a packed layer reorders its input instead."""
    weight: Any = entry.read()
    if isinstance(weight, np.ndarray):
        weight = weight.take(order, axis=-1)
        return act_order.Sorted(weight)
    return act_order.Sorted(weight, np.argsort(order).astype(INT32))
