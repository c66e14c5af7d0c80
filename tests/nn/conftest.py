from importlib.util import find_spec

import pytest

NEEDS = {
    "test_modules.py": ["torch"],
    "test_quantize_model.py": ["torch", "transformers"],
    "test_from_pretrained.py": ["torch", "transformers", "accelerate"],
    "test_lora.py": ["torch", "transformers", "accelerate", "peft"],
}
collect_ignore = [name for name, packages in NEEDS.items() if not all(map(find_spec, packages))]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
