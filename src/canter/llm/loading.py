"""A causal model and its tokenizer, from a hub name, a folder or objects."""

import os
import zlib
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from canter.config.paths import user_path
from canter.errors import CheckpointError, InvalidHyperparameter


def name_of(model: Any) -> str:
    if isinstance(model, str | os.PathLike):
        return str(user_path(model)) if str(model).startswith("~") else str(model)
    return getattr(model, "name_or_path", "")


def load_tokenizer(tokenizer: Any, model: Any) -> Any:
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        if not (name := name_of(model if tokenizer is None else tokenizer)):
            raise InvalidHyperparameter("The model does not say where its tokenizer is: give one as tokenizer=.")
        tokenizer = _from_pretrained(AutoTokenizer, "tokenizer", name)
        if tokenizer.vocab_size <= len(tokenizer.all_special_ids):  # Without its files, transformers makes one up.
            raise CheckpointError(f"There is no tokenizer in {name}. Save one there, or give tokenizer=.")
    if tokenizer.eos_token_id is None:
        raise InvalidHyperparameter("The tokenizer has no eos_token, so a reply could never end. Set one.")
    return tokenizer


def load_model(model: Any, dtype: torch.dtype) -> Any:
    """An object is never made less precise, as that would round its position frequencies too."""
    if isinstance(model, str | os.PathLike):
        # A config file may name an attention kernel to download and run; None overrides it.
        options = {"dtype": dtype, "use_safetensors": True, "attn_implementation": None, "output_loading_info": True}
        name = name_of(model)
        model, report = _from_pretrained(AutoModelForCausalLM, "model", name, **options)
        if missing := sorted(report["missing_keys"]):
            raise CheckpointError(f"{name} is not a whole causal language model: it lacks the weight {missing[0]}.")
    if getattr(model, "peft_config", None):
        raise InvalidHyperparameter(
            "The model already has an adapter. Give the model as it was before, or merge the adapter into it "
            "(merge_and_unload). Canter adds its own, as lora_rank says."
        )
    if not isinstance(model, PreTrainedModel) or model.get_output_embeddings() is None or not model.can_generate():
        raise InvalidHyperparameter(
            f"model must be a hub name, a folder or a causal model of transformers, got {type(model).__name__}."
        )
    if model.config.is_encoder_decoder or getattr(model, "is_quantized", False):
        raise InvalidHyperparameter("The model must be a decoder alone, and not quantized.")
    return model if model.dtype == dtype or (model.dtype, dtype) == (torch.float32, torch.bfloat16) else model.float()


def fingerprint(model: Any) -> str:
    """Of a sample of each weight, rounded so that loading in bfloat16 gives the same."""
    crc = 0
    for weight in model.parameters():
        sample = weight.detach().flatten()[:: max(1, weight.numel() // 1024)]
        crc = zlib.crc32(sample.bfloat16().float().cpu().numpy().tobytes(), crc)
    return f"{crc:08x}"


def _from_pretrained(auto: Any, kind: str, name: str, **options: Any) -> Any:
    if name.startswith((".", os.sep)) and not Path(name).is_dir():
        raise CheckpointError(f"There is no model folder at {name}.")
    try:
        return auto.from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # The hub, JSON, safetensors and the tokenizers each have errors of their own.
        raise CheckpointError(f"Cannot load the {kind} {name}, as a folder or a hub name: {error}") from error
