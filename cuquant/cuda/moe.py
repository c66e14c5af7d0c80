"""Plans the mixtures of experts."""

from typing import Any

from cuquant.cuda.plan import Plan


def moe_matmul(plan: Plan, *arguments: Any) -> None:
    raise NotImplementedError("mxfp4_moe_matmul has no GPU kernel")


def moe(plan: Plan, *arguments: Any) -> None:
    raise NotImplementedError("mxfp4_moe has no GPU kernel")
