"""What `from_pretrained` chooses on a GPU that multiplies only float16."""

from unittest import mock

import pytest
import torch

from cuquant.nn.transformers import opening
from tests.nn.models import tiny


@pytest.mark.parametrize(
    ("capability", "requested", "dtype"),
    [
        ((7, 5), None, torch.float16),
        ((7, 5), "auto", torch.float16),
        ((7, 5), "float32", torch.float32),
        ((8, 0), None, torch.bfloat16),
    ],
)
def test_float16_is_the_default_on_sm_75_alone(capability, requested, dtype):
    config, checkpoint = tiny("llama").config, mock.Mock(entries={})
    config.dtype = torch.bfloat16
    with mock.patch.multiple(
        torch.cuda, is_available=lambda: True, get_device_capability=lambda: capability
    ):
        assert opening._choose_dtype(requested, config, checkpoint) == dtype
