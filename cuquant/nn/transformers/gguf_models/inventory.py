"""The settings and tensors of a GGUF model. Each is taken once, so that none can be overlooked."""

import math
from typing import Any

from cuquant.checkpoints.checkpoint import Checkpoint
from cuquant.checkpoints.files.stored import Entry
from cuquant.nn.layers import listed

REQUIRED: Any = object()


class Inventory:
    """Only keys under the architecture's name bear on the model. They are taken without it."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.path, self.metadata = checkpoint.path, checkpoint.gguf_metadata
        if (kind := self.metadata.get("general.type", "model")) != "model":
            raise ValueError(f"{self.path} is no language model: its general.type is {kind!r}")
        if "general.architecture" not in self.metadata:
            raise ValueError(f"{self.path} lacks general.architecture")
        if (count := self.metadata.get("split.count") or 1) != len(checkpoint.shards):
            raise ValueError(
                f"{self.path} is one of {count} shards, whose names must end as "
                f"-00001-of-{count:0>5}.gguf does"
            )
        self.architecture = str(self.metadata["general.architecture"])
        self._prefix = f"{self.architecture}."
        self.tensors = dict(checkpoint.entries)
        self.settings = {
            key.removeprefix(self._prefix): value
            for key, value in self.metadata.items()
            if key.startswith(self._prefix)
        }

    def number(self, key: str, default: Any = REQUIRED) -> Any:
        """A positive one. Writers put 0 for what a model does not have."""
        value = self.settings.pop(key, 0)
        if not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise self.refusal(key, value)
        if not value and default is REQUIRED:
            raise ValueError(f"{self.path} lacks {self._prefix}{key}")
        return value or default

    def expect(self, key: str, wanted: Any) -> None:
        """For a setting that the model's class has no say in."""
        if (value := self.settings.pop(key, wanted)) != wanted:
            raise self.refusal(key, value)

    def tensor(self, name: str) -> Entry:
        if name not in self.tensors:
            raise ValueError(f"{self.path} lacks the tensor {name}")
        return self.tensors.pop(name)

    def refusal(self, key: str, value: Any) -> ValueError:
        return ValueError(
            f"{self.path} sets {self._prefix}{key} to {value!r:.60}, which cuquant cannot apply"
        )

    def check_no_setting_left(self) -> None:
        for key, value in self.settings.items():
            raise self.refusal(key, value)

    def check_no_tensor_left(self, model: str) -> None:
        if self.tensors:
            raise ValueError(f"{model} has no place for {listed(self.tensors)}, of {self.path}")
