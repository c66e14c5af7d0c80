from importlib.util import find_spec

import pytest

NEEDS = {
    "test_modules.py": ["torch"],
    "test_quantize_model.py": ["torch", "transformers", "accelerate"],
    "test_from_pretrained.py": ["torch", "transformers", "accelerate"],
    "test_embedding.py": ["torch", "transformers", "accelerate"],
    "test_example.py": ["torch", "transformers", "accelerate"],
    "test_fused.py": ["torch", "transformers", "accelerate", "peft"],
    "test_gguf.py": ["torch", "transformers", "accelerate", "peft", "gguf"],
    "test_turing.py": ["torch", "transformers", "accelerate"],
    "test_other_checkpoints.py": ["torch", "transformers", "accelerate", "peft", "gguf"],
    "test_task_heads.py": ["torch", "transformers", "accelerate", "peft"],
    "test_generate.py": ["torch", "transformers", "accelerate"],
    "test_state_dicts.py": ["torch", "transformers", "accelerate"],
    "test_saving.py": ["torch", "transformers", "accelerate", "peft"],
    "test_evaluate.py": ["torch", "transformers"],
    "test_private.py": ["torch", "transformers", "accelerate", "peft"],
    "test_diffusers.py": ["torch", "accelerate", "diffusers"],
    "test_expert_lora.py": ["torch", "transformers", "accelerate", "peft"],
    "test_sharding.py": ["torch", "transformers", "accelerate", "peft"],
    "test_lora.py": ["torch", "transformers", "accelerate", "peft"],
}
collect_ignore = [name for name, packages in NEEDS.items() if not all(map(find_spec, packages))]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
