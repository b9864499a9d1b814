"""A causal model and its tokenizer: from a hub name, a model's, an adapter's or a run's folder, or objects."""

import contextlib
import os
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file, find_adapter_config_file

from canter.config.paths import user_path
from canter.errors import CheckpointError, InvalidHyperparameter, RlError
from canter.llm import adapters
from canter.llm.checkpoint import CHECKPOINT_FILE
from canter.llm.model_folders import ADAPTER, BASE_FINGERPRINT, BEST, MODEL, STEP
from canter.runs.folder import BEST as BEST_WEIGHTS
from canter.runs.folder import CHECKPOINT, RunFolder

_CAUSAL = "a whole causal language model"
_MERGED = "the merged model, which a run keeps in its folder's model/"
TRAINED_WITH: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""The tokenizer that each model object was last trained with, for the trainer that goes on from it."""


def name_of(model: Any) -> str:
    if isinstance(model, str | os.PathLike):
        return str(user_path(model)) if str(model).startswith("~") else str(model)
    return getattr(model, "name_or_path", "")


def base_of(model: Any) -> Any:
    """The model of transformers. An adapter's layers are inside it."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def load_tokenizer(tokenizer: Any, model: Any) -> Any:
    if tokenizer is None and isinstance(model, torch.nn.Module):
        tokenizer = TRAINED_WITH.get(base_of(model))
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        if not (name := name_of(model if tokenizer is None else tokenizer)):
            raise InvalidHyperparameter("The model does not say where its tokenizer is: give one as tokenizer=.")
        tokenizer = read_tokenizer(name)
    if tokenizer.eos_token_id is None:
        raise InvalidHyperparameter("The tokenizer has no eos_token, so a reply could never end. Set one.")
    return tokenizer


def read_tokenizer(name: str) -> Any:
    with _loading("tokenizer", name):
        tokenizer = AutoTokenizer.from_pretrained(_tokenizer_source(name), trust_remote_code=False)
    if tokenizer.vocab_size <= len(tokenizer.all_special_ids):  # Without its files, transformers makes one up.
        raise CheckpointError(f"There is no tokenizer in {name}. Save one there, or give tokenizer=.")
    return tokenizer


def read_classifier(name: str) -> Any:
    with _loading("reward model", name):
        if file := find_adapter_config_file(name):  # transformers hands it to peft.
            adapters.read_settings(Path(file), allowed={"modules_to_save"})
        return _read_weights(AutoModelForSequenceClassification, "a trained reward model", name)


def load_model(model: Any, dtype: torch.dtype) -> Any:
    """A `PeftModel` if it has an adapter. An object is never made less precise, as that would round its positions."""
    if isinstance(model, str | os.PathLike):
        with _loading("model", name := name_of(model)):
            model = _read_model(_result_in(name, (ADAPTER, MODEL)), dtype)
    elif isinstance(model, PeftModel):
        adapters.check_adapter(model)
        for module in (module for name, module in model.named_modules() if ".lora_" in name):
            module.float()
    elif getattr(model, "peft_config", None):
        raise InvalidHyperparameter(
            "The model already has an adapter inside it. To train it further, give its PeftModel (trainer.model) or "
            "the adapter's folder."
        )
    base = base_of(model)
    if not isinstance(base, PreTrainedModel) or base.get_output_embeddings() is None or not base.can_generate():
        raise InvalidHyperparameter(
            f"model must be a hub name, a folder or a causal model of transformers, got {type(base).__name__}."
        )
    if base.config.is_encoder_decoder or getattr(base, "is_quantized", False):
        raise InvalidHyperparameter("The model must be a decoder alone, and not quantized.")
    return model if base.dtype == dtype or (base.dtype, dtype) == (torch.float32, torch.bfloat16) else model.float()


def check_vocabulary(reference: Any, given: Any, model: Any, tokenizer: Any) -> None:
    """Refuses a `reference`, loaded from `given`, whose tokens are not the model's.

    Sizes of one family pad their vocabularies differently, so sizes are compared only where it has no tokenizer.
    """
    size, own = (x.get_input_embeddings().weight.shape[0] for x in (reference, model))
    try:
        same = load_tokenizer(None, given).get_vocab() == tokenizer.get_vocab() and size >= len(tokenizer)
    except RlError:
        same = size == own
    if not same:
        raise InvalidHyperparameter(
            "reference_model must have the model's vocabulary: the same tokens, with the same numbers. "
            f"It has {size:,} tokens, and the model {own:,}."
        )


def fingerprint(model: Any, with_adapter: bool = True) -> str:
    """Of a sample of each weight, rounded so that loading in bfloat16 gives the same."""
    crc = 0
    for name, weight in model.named_parameters():
        if with_adapter or ".lora_" not in name:
            sample = weight.detach().flatten()[:: max(1, weight.numel() // 1024)]
            crc = zlib.crc32(sample.cpu().bfloat16().float().numpy().tobytes(), crc)
    return f"{crc:08x}"


def _result_in(name: str, kinds: tuple[str, ...]) -> str:
    """For a run's folder or its `best`, the first of those folders that it has. Any other name stays as it is."""
    run = Path(name).parent if Path(name).name == BEST else Path(name)
    if not (Path(name).is_dir() and RunFolder(run).facts()):
        return name
    for path in (path for kind in kinds if (path := Path(name, kind)).is_dir()):
        _check_current(path, run / (CHECKPOINT if run == Path(name) else BEST_WEIGHTS))
        return str(path)
    raise CheckpointError(f"The run in {name} has written no language model. If it was stopped, resume it first.")


def _check_current(result: Path, checkpoint: Path) -> None:
    """Models are written when a `train` call ends, so a run that went on and was stopped still has older ones."""
    if (result / STEP).is_file() and checkpoint.is_file():
        written, reached = int((result / STEP).read_bytes()), CHECKPOINT_FILE.read_header(checkpoint).steps
        if written < reached:
            raise CheckpointError(
                f"{checkpoint} is of step {reached:,}, but {result} of step {written:,}. Resume that run first, or "
                f"give {result} for the older weights."
            )


def _file_in(name: str, file: str) -> str | None:
    """Of a folder, or downloaded from the hub."""
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def _tokenizer_source(name: str) -> str:
    name = _result_in(name, (MODEL, ADAPTER))
    file = find_adapter_config_file(name)
    if file and not _file_in(name, "tokenizer_config.json"):
        beside = Path(name).parent / MODEL
        return str(beside) if _run_of(Path(name)) and beside.is_dir() else _base_named(Path(file))
    return name


def _read_model(name: str, dtype: torch.dtype) -> Any:
    if not (file := find_adapter_config_file(name)):
        return _read_weights(AutoModelForCausalLM, _CAUSAL, name, dtype=dtype)
    settings = adapters.read_settings(Path(file))
    if _file_in(name, "model.safetensors.index.json") or _file_in(name, "model.safetensors"):
        raise CheckpointError(f"{name} holds both a model and an adapter. Give each a folder of its own.")
    base_name, revision = _base_named(Path(file)), settings.get("revision")
    with _loading(f"base of the adapter {name},", base_name, f" If it was moved, give {_MERGED}."):
        if find_adapter_config_file(base_name, revision=revision):
            raise CheckpointError(f"The adapter {name} names {base_name} as its base, which is an adapter too.")
        base = _read_weights(AutoModelForCausalLM, _CAUSAL, base_name, dtype=dtype, revision=revision)
    if _stored_fingerprint(name) not in (None, fingerprint(base)):
        raise CheckpointError(f"The adapter {name} was trained on other weights than {base_name} has. Give {_MERGED}.")
    model = adapters.load_adapter(base, settings, Path(cached_file(name, "adapter_model.safetensors") or ""))
    model.peft_config["default"].revision = revision
    return model


def _read_weights(auto: Any, kind: str, name: str, **options: Any) -> Any:
    # A config file may name an attention kernel to download and run; None overrides it.
    options |= {"trust_remote_code": False, "use_safetensors": True, "attn_implementation": None}
    model, report = auto.from_pretrained(name, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise CheckpointError(f"{name} is not {kind}: it lacks the weight {missing[0]}.")
    return model


def _base_named(file: Path) -> str:
    if not isinstance(name := adapters.read_settings(file).get("base_model_name_or_path"), str) or not name:
        raise CheckpointError(
            f"The adapter in {file.parent} names no base model. Give peft.PeftModel.from_pretrained(base, folder), "
            f"or {_MERGED}."
        )
    return name


def _run_of(adapter: Path) -> Path | None:
    return adapter.parent if adapter.name == ADAPTER and (adapter.parent / CHECKPOINT).is_file() else None


def _stored_fingerprint(adapter: str) -> str | None:
    """Of the weights that it was trained on. Before adapters had that file, their run's checkpoint said."""
    if file := _file_in(adapter, BASE_FINGERPRINT):
        return Path(file).read_text(encoding="utf-8").strip()
    return CHECKPOINT_FILE.read_header(run / CHECKPOINT).model_fingerprint if (run := _run_of(Path(adapter))) else None


@contextlib.contextmanager
def _loading(kind: str, name: str, advice: str = "") -> Iterator[None]:
    if name.startswith((".", os.sep)) and not Path(name).is_dir():
        raise CheckpointError(f"Cannot load the {kind} {name}: there is no model folder there.{advice}")
    try:
        yield
    except RlError:
        raise
    except Exception as error:  # The hub, JSON, safetensors and the tokenizers each have errors of their own.
        raise CheckpointError(f"Cannot load the {kind} {name}, as a folder or a hub name: {error}{advice}") from error
