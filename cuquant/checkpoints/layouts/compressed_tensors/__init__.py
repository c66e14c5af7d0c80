"""compressed-tensors, the layout of llm-compressor, which transformers and vLLM open."""

from cuquant.checkpoints.layouts.compressed_tensors.config import understand
from cuquant.checkpoints.layouts.compressed_tensors.tensors import LAYOUT, find
from cuquant.checkpoints.layouts.compressed_tensors.writer import Writer

__all__ = ["LAYOUT", "Writer", "find", "understand"]
