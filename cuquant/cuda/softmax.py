"""Plans softmax and softmax_backward."""

from typing import Any


def softmax(*arguments: Any) -> None:
    raise NotImplementedError("softmax has no GPU kernel yet")


def softmax_backward(*arguments: Any) -> None:
    raise NotImplementedError("softmax_backward has no GPU kernel yet")
