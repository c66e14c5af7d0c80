from importlib.util import find_spec

# vLLM pins its own torch, so .ci/run gives these tests an environment of their own.
collect_ignore = [] if find_spec("vllm") else ["test_fusion.py", "test_ops.py", "test_serving.py"]
