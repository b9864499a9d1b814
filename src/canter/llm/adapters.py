"""LoRA adapters: adding a new one, and loading an earlier one to train further."""

import dataclasses
import json
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers.pytorch_utils import Conv1D

from canter.errors import CheckpointError, InvalidHyperparameter

_SIZES = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}
_TARGETS = {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
_WITHOUT_EFFECT = {"auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type", "inference_mode"}
_WITHOUT_EFFECT |= {"lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config"}
_PLAIN = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": (True, "gaussian", "orthogonal")}
_MERGE_IT = "Merge it into its model with peft's merge_and_unload, and give that."


def layers_to_adapt(model: Any, wanted: Sequence[str] | None) -> list[str]:
    """By default all linear layers but the output layer and routers, whose choice of experts a small change can flip.

    peft's own "all-linear" would also take the fused weights of a mixture of experts, which are not layers.
    """
    linear = _inner_linear_layers(model)
    if not wanted:
        return [name for name in linear if not _is_router(name)]
    # A router of a class of its own returns its choices, to which nothing can be added.
    usable = [name for name, x in linear.items() if type(x) is torch.nn.Linear or not _is_router(name)]
    found = {end: _ending_in(end, usable) for end in wanted}
    for end in (end for end, names in found.items() if not names):
        raise InvalidHyperparameter(f"lora_modules names {end!r}, which is not in the model's layers, or not linear.")
    return [name for names in found.values() for name in names]


def add_adapter(model: Any, layers: Sequence[str], seed: int = 0, **sizes: Any) -> Any:
    """`model` as a `PeftModel`. `sizes` are for peft's `LoraConfig`."""
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="fan_in_fan_out")
        torch.default_generator.manual_seed(seed % 2**63)
        try:
            model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=list(layers), **sizes))
        except ValueError as error:
            raise InvalidHyperparameter(f"Cannot add LoRA to this model; set lora_modules. {error}") from error
    lora = model.peft_config["default"]
    if lora.target_parameters:
        raise InvalidHyperparameter(
            "This release of peft takes some of the model's layers for fused experts. Upgrade it, or keep "
            "lora_modules to the attention's layers."
        )
    lora.target_modules = set(layers)  # peft shortens them to their ends, which on loading match fused experts too.
    return model.eval()


def read_settings(file: Path, allowed: Collection[str] = ()) -> dict[str, Any]:
    """An `adapter_config.json`. It is not left to peft, which imports a module that the file may name."""
    try:
        settings = dict(json.loads(file.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise CheckpointError(f"Cannot read {file}: {error}") from error
    _check_plain({key: value for key, value in settings.items() if key not in allowed})
    return settings


def load_adapter(model: Any, settings: Mapping[str, Any], file: Path) -> Any:
    """`model` with the adapter whose weights are in `file`."""
    try:
        stored = load_file(file)
        targets = LoraConfig(**{key: settings[key] for key in _TARGETS & settings.keys()})
        layers = [name for name in _inner_linear_layers(model) if check_target_module_exists(targets, name)]
        model = add_adapter(model, layers, **{key: settings[key] for key in _SIZES & settings.keys()})
    except (OSError, SafetensorError, TypeError, ValueError, re.error) as error:
        raise CheckpointError(f"Cannot load the adapter in {file.parent}: {error.__cause__ or error}") from error
    needed = {name.replace(".default.", "."): x for name, x in model.named_parameters() if ".lora_" in name}
    for name in sorted(needed.keys() | stored.keys()):
        if name not in needed or name not in stored or needed[name].shape != stored[name].shape:
            raise CheckpointError(
                f"The adapter in {file.parent} does not fit its config and the model's inner linear layers, at {name}."
            )
        needed[name].detach().copy_(stored[name])
    return model


def check_adapter(model: Any) -> None:
    """Refuses a `PeftModel` that has anything but one plain LoRA adapter in use, on linear layers."""
    if list(model.peft_config) != ["default"]:
        raise InvalidHyperparameter(f"The model must have one adapter, named default; it has {[*model.peft_config]}.")
    _check_plain(dataclasses.asdict(model.peft_config["default"]))
    layers = {name: x for name, x in model.get_base_model().named_modules() if isinstance(x, BaseTunerLayer)}
    if not layers:
        raise InvalidHyperparameter("The model's adapter was unloaded. Give the model that merge_and_unload returned.")
    for name, layer in layers.items():
        if type(layer) is not LoraLinear or layer is model.get_output_embeddings():
            raise InvalidHyperparameter(f"The adapter is on {name}, which is not an inner linear layer. {_MERGE_IT}")
        if layer.merged or layer.disable_adapters:
            raise InvalidHyperparameter("The model's adapter is merged or turned off. Undo that first.")


def keys_of(model: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """The config keys that the model's adapter has already settled. Those `given` must agree."""
    lora = model.peft_config["default"]
    keys = {"lora_rank": lora.r, "lora_alpha": lora.lora_alpha}
    differing = [f"{key}={value}" for key, value in keys.items() if given.get(key, value) != value]
    adapted = {name for name, layer in model.get_base_model().named_modules() if isinstance(layer, LoraLinear)}
    named = [_ending_in(end, adapted) for end in given.get("lora_modules") or ()]
    if named and (not all(named) or adapted != set().union(*named)):
        differing.append(f"lora_modules={sorted({name.rpartition('.')[2] for name in adapted})}")
    if differing:
        raise InvalidHyperparameter(
            f"The adapter to train further has {differing[0]}. Leave that key out, or for a new adapter start from the "
            "merged model, which a run keeps in its folder's model/."
        )
    return keys


def _check_plain(settings: Mapping[str, Any]) -> None:
    """peft's other options are all off when they are false, null or empty."""
    for key, value in settings.items():
        if value and key not in _SIZES | _TARGETS | _WITHOUT_EFFECT and value not in _PLAIN.get(key, ()):
            raise InvalidHyperparameter(f"The adapter is not plain LoRA: it has {key}={value!r}. {_MERGE_IT}")


def _inner_linear_layers(model: Any) -> dict[str, Any]:
    head = model.get_output_embeddings()
    return {name: x for name, x in model.named_modules() if isinstance(x, torch.nn.Linear | Conv1D) and x is not head}


def _is_router(name: str) -> bool:
    """It may also be a layer inside one, as in `mlp.gate.wg`."""
    return any(part == "gate" or "router" in part for part in name.split("."))


def _ending_in(end: str, names: Collection[str]) -> list[str]:
    return [name for name in names if f".{name}".endswith(f".{end}")]
