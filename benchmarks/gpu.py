"""What the GPU's benchmarks share.

With NANCHECK_SMOKE=1 they run on the CPU at toy sizes, which tests only the benchmarks themselves.
"""

import os

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from nancheck._ops import cuda

SMOKE = bool(os.environ.get("NANCHECK_SMOKE"))
DEVICE = torch.device("cpu" if SMOKE else "cuda:0")
# Width, width of the MLP, layers and vocabulary.
SHAPES = {"toy": (8, 16, 2, 64), "1B": (2048, 8192, 13, 32768), "7B": (4096, 11008, 32, 32000)}

needs_gpu = pytest.mark.skipif(not (SMOKE or torch.cuda.is_available()), reason="no GPU")


def finished(function, repeats=1):
    assert SMOKE or cuda.serves(DEVICE), cuda.describe()

    def run():
        for _ in range(repeats):
            result = function()
        torch.get_device_module(DEVICE).synchronize()
        return result

    return run


def llama(size, device=DEVICE, dtype=torch.float32):
    width, inner, layers, vocabulary = SHAPES["toy" if SMOKE else size]
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=max(1, width // 128),
        use_cache=False,
    )
    torch.manual_seed(0)
    with device:
        return LlamaForCausalLM(config).to(dtype)
