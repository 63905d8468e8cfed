"""Runs vLLM's GPU wheel on a CPU: PyTorch stands in for its C++, and Triton is interpreted."""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability

_operators = torch.library.Library("_C", "FRAGMENT")
_operators.define("init_cpu_memory_env(int[] nodes) -> ()")
_operators.impl("init_cpu_memory_env", lambda nodes: None, "CompositeImplicitAutograd")


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def opaque_attention_op(cls):
        return False  # The operator would take only this platform's tensors.

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """As on a GPU. vLLM's CPU platform ignores the choice."""
        reasons = selected_backend.get_class().validate_configuration(
            device_capability=DeviceCapability(9, 0), **attn_selector_config._asdict()
        )
        if reasons:
            raise ValueError(f"Selected backend {selected_backend} is not valid: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "cpu_worker.Worker"
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.compilation_config.custom_ops = ["none"]
