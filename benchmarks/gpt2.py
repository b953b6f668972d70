"""GPT-2 (124M) with random weights."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel


def build() -> GPT2LMHeadModel:
    """Without dropout, whose random numbers take so long on a CPU that they would flatter us."""
    torch.manual_seed(0)
    config = GPT2Config(use_cache=False, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    model = GPT2LMHeadModel(config).train()
    model.loss_type = "ForCausalLM"  # or it logs a warning, which does not compile
    return model
