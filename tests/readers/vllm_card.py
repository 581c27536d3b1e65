"""Makes vLLM's official wheel build its models on the CPU, as it would on a given NVIDIA card.

vLLM then chooses that card's kernels and loads the files for them, but no kernel can run.
Everything here changes the whole process, so only `vllm_worker.py` imports this file.
"""

import os
import sys
import types
from importlib import import_module

import torch

_EXTENSIONS = "_C_stable_libtorch", "_moe_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C"
# vLLM's layers look these ops up as they are built, and call them only in a forward pass.
_OPS = "silu_and_mul", "mul_and_silu", "gelu_and_mul", "gelu_tanh_and_mul"
_OPS += "gelu_new", "gelu_quick", "relu_squared"
# These ops tell whether the wheel has a kernel for a card. The numbers are the oldest such cards.
_QUERIES = {
    "cutlass_scaled_mm_supports_fp8": 89,
    "cutlass_scaled_mm_supports_block_fp8": 90,
    "cutlass_group_gemm_supported": 90,
    "cutlass_scaled_mm_supports_fp4": 100,
    "mxfp4_experts_quant_supported": 100,
}
# FlashInfer is one of vLLM's requirements, so a real installation has all these parts of it.
_FLASHINFER = "", "_moe", "_cutedsl", "_bf16_fp4", "_trtllm_fused_moe", "_cutlass_fused_moe"


def stay_local(scratch):
    """Keeps vLLM off the network, and has it write its caches into the folder `scratch`."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1", VLLM_PLUGINS="")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(VLLM_CACHE_ROOT=str(scratch), VLLM_CONFIG_ROOT=str(scratch))

    def refuse_connections(event, arguments):
        if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
            raise RuntimeError(f"vLLM's loader must stay local, but it called {event}")

    sys.addaudithook(refuse_connections)


def _cannot_run(*arguments):
    raise RuntimeError("vLLM's kernels need a GPU")


def _replace_extensions():
    for name in _EXTENSIONS:
        sys.modules[f"vllm.{name}"] = types.ModuleType(name)
    for name in _OPS:
        setattr(torch.ops._C, name, _cannot_run)
    for name, oldest in _QUERIES.items():
        setattr(torch.ops._C, name, lambda capability, oldest=oldest: capability >= oldest)


def _replace_platform(capability):
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    class Card(NonNvmlCudaPlatform):
        device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"

        @classmethod
        def get_device_capability(cls, device_id=0):
            return DeviceCapability(*divmod(capability, 10))

        @classmethod
        def get_device_name(cls, device_id=0):
            return f"sm{capability}"

        @classmethod
        def get_device_total_memory(cls, device_id=0):
            return 80 * 2**30

        @classmethod
        def num_compute_units(cls, device_id=0):
            return 128

        @classmethod
        def is_pin_memory_available(cls):
            return False

        @classmethod
        def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
            name = "TRITON_MLA" if attn_selector_config.use_mla else "TRITON_ATTN"
            return AttentionBackendEnum[name].get_path()

        @classmethod
        def get_vit_attn_backend(cls, head_size, dtype, backend=None):
            return AttentionBackendEnum.TORCH_SDPA

    vllm.platforms._current_platform = Card()


def _replace_queries(capability):
    """Answers what vLLM and Humming would ask a card or a compiler."""
    flashinfer, deep_gemm = (import_module(f"vllm.utils.{n}") for n in ("flashinfer", "deep_gemm"))
    for part in _FLASHINFER:
        setattr(flashinfer, f"has_flashinfer{part}", lambda: True)
    deep_gemm.is_deep_gemm_supported = deep_gemm.is_deep_gemm_e8m0_used = lambda: capability >= 90
    import_module("vllm.utils.torch_utils").aux_stream = lambda: None
    major, minor = divmod(capability, 10)
    card = types.SimpleNamespace(
        sm_major=major, sm_minor=minor, sm_version=capability, is_ppu=False
    )
    import_module("humming.device").DeviceInfo._get_value = lambda _: card


def pretend(capability):
    """Imports vLLM for a card of this compute capability, such as 90 for an H100."""
    # Without a visible card, vLLM keeps the real Triton, although that finds no driver.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    _replace_extensions()
    _replace_platform(capability)
    _replace_queries(capability)
    # This would import a compiler for a router's kernel.
    router = import_module("vllm.model_executor.layers.fused_moe.router.gate_linear").GateLinear
    router._register_sm90_bf16x3_warmup = lambda _: None
    # Another process would lack these replacements.
    import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda run: run()
