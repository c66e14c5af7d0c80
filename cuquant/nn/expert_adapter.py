"""PEFT's LoRA layer for a stack of packed experts. Importing this imports PEFT."""

from typing import Any, NoReturn

import torch
from peft.tuners import lora

from cuquant.nn.decoded import refuse_change
from cuquant.nn.low_rank import Update


class ParamWrapper(lora.ParamWrapper):
    """Hands its factors to the experts, where PEFT's own class adds their product to the weight.

    The factors, their names and their order are PEFT's. So is the class's name, which PEFT checks.
    """

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.pop("adapter_names", None) is not None:
            raise ValueError("adapters on experts cannot vary within a batch: drop adapter_names")
        active = [] if self.disable_adapters else self.active_adapters
        if updates := [self._update(name) for name in active if name in self.lora_A]:
            kwargs["updates"] = {**kwargs.get("updates", {}), self.parameter_name: updates}
        return self.base_layer(x, *args, **kwargs)

    def _update(self, name: str) -> Update:
        experts = self.get_base_layer()
        a = self.lora_A[name].weight.unflatten(0, (experts.num_experts, -1))
        b = self.lora_B[name].weight.unflatten(1, (-1, experts.num_experts)).mT
        if experts.was_in_out and not experts.is_transposed:  # PEFT takes its inputs for outputs
            a, b = b.permute(1, 2, 0), a.permute(2, 0, 1)
        return Update(a, b, self.scaling[name])

    def merge(self, *args: Any, **kwargs: Any) -> NoReturn:
        refuse_change()
