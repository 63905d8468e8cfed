"""These tests need a process of their own, since importing vLLM patches PyTorch."""

import os

import pytest
import torch

if os.environ.get("FOVEATE_TEST_VLLM"):
    os.environ.update(
        # By default vLLM reports its use, and looks for the address that faces the internet.
        VLLM_NO_USAGE_STATS="1",
        VLLM_HOST_IP="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_USE_V2_MODEL_RUNNER="0",  # The other has no CPU form.
    )
    if not torch.cuda.is_available():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Or vLLM would turn Triton off.

    from vllm.platforms import builtin_platform_plugins

    builtin_platform_plugins.clear()
    builtin_platform_plugins["cpu"] = lambda: "cpu_platform.Platform"


class _Skipped(pytest.Module):
    def collect(self):
        pytest.skip("needs vLLM: run scripts/test-vllm")


def pytest_pycollect_makemodule(module_path, parent):
    if not os.environ.get("FOVEATE_TEST_VLLM"):
        return _Skipped.from_parent(parent, path=module_path)
    return None


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A folder that both vLLM and Transformers load."""
    from vllm import ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM

    from tiny_models import DECODER, build

    # Or vLLM would import the class in another process, to inspect it.
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    folder = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    build("llama", DECODER, "eager").save_pretrained(folder)
    return str(folder)
