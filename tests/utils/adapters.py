"""PEFT LoRA adapters for the tiny models."""

import copy

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict


def make_lora_adapter(base, seed, targets, parameters=None, **lora_options):
    """Return a PEFT model, the arguments for `update_weights_from_adapter`, and the merged model.

    `targets` and `parameters` are PEFT's `target_modules` and `target_parameters`.
    """
    config = LoraConfig(
        r=4, lora_alpha=8, target_modules=targets, target_parameters=parameters, **lora_options
    )
    peft_model = get_peft_model(copy.deepcopy(base), config).requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in peft_model.named_parameters():
        if "lora_" in name:
            weight.normal_(0, 0.1, generator=generator)
    adapter_tensors = get_peft_model_state_dict(peft_model, save_embedding_layers=False)
    merged_model = copy.deepcopy(peft_model).merge_and_unload()
    return peft_model, (adapter_tensors, config.to_dict()), merged_model
