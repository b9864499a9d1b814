"""A sequence-classification model as a reward function."""

import os
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from canter.config.kinds import Count, parse
from canter.errors import InvalidHyperparameter
from canter.llm.chat import Chat
from canter.llm.learner import in_batches
from canter.llm.loading import name_of, read_classifier, read_tokenizer
from canter.llm.messages import continued, has_calls
from canter.llm.packing import Tokens
from canter.llm.rows import Row
from canter.llm.tool_format import teach_tools


class RewardModel:
    """A reward function that scores a prompt and its completion with a sequence-classification model.

    `GRPOTrainer` wraps any model that is passed as `reward_fn` in this class. Construct it yourself to choose the
    tokenizer or the batch size.

    Args:
        model: A sequence-classification model with one output: a hub name, a folder or a model object.
        tokenizer: A tokenizer, or its hub name or folder. None loads the model's own. Messages go through its chat
            template.
        batch_size: How many completions are scored in one forward pass.
    """

    def __init__(self, model: Any, tokenizer: Any = None, batch_size: int = 8) -> None:
        name = name_of(model)
        self.__name__ = Path(name).name or "reward_model"
        self._batch_size = parse("batch_size", batch_size, Count)
        self._is_ours = isinstance(model, str | os.PathLike)
        self._model = (read_classifier(name) if self._is_ours else model).eval()
        if not _is_classifier(self._model):
            raise InvalidHyperparameter(f"A reward model must classify sequences, got {type(model).__name__}.")
        if (labels := self._model.config.num_labels) != 1:
            raise InvalidHyperparameter(
                f"The reward model {self.__name__} has {labels} outputs, not one. Pick one in a reward function."
            )
        self._tokenizer = _load_tokenizer(model if tokenizer is None else tokenizer)
        self._chat = Chat(self._tokenizer, datetime.now())
        self._knows_tools = False

    def to(self, device: torch.device) -> None:
        """Moves the model to a device, if it was loaded by name. A model that was passed as an object is not moved.

        Args:
            device: The PyTorch device.
        """
        if self._is_ours:
            self._model.to(device)

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[float]:
        """Scores each prompt together with its completion.

        Args:
            prompts: The prompts, each a string or a list of messages.
            completions: A completion for each prompt, in the same form as the prompt.
            **columns: The dataset's other columns, each a list. `tools` and `chat_template_kwargs` go to the chat
                template, and the rest are ignored.

        Returns:
            The model's output, a raw logit, for each completion.
        """
        rows = [
            Row({name: values[index] for name, values in columns.items()}, f"the reward model {self.__name__}")
            for index in range(len(prompts))
        ]
        sequences = list(map(self.encode, rows, prompts, completions))
        # A decoder reads its last token that is not its own config's padding, whatever the mask or the tokenizer says.
        pad = getattr(self._model.config.get_text_config(), "pad_token_id", None)
        can_pad = pad is not None and pad >= 0
        scores: dict[Tokens, float] = {}
        for batch in in_batches(sorted(dict.fromkeys(sequences), key=len), self._batch_size if can_pad else 1):
            gaps = [len(batch[-1]) - len(tokens) for tokens in batch]
            tokens = [[*tokens, *[pad] * gap] for tokens, gap in zip(batch, gaps, strict=True)]
            mask = [[1] * (len(batch[-1]) - gap) + [0] * gap for gap in gaps]
            inputs = torch.tensor([tokens, mask], device=self._model.device)
            logits = self._model(input_ids=inputs[0], attention_mask=inputs[1]).logits
            scores.update(zip(batch, logits[:, 0].float().tolist(), strict=True))
        return [scores[tokens] for tokens in sequences]

    def encode(self, row: Row, prompt: Any, completion: Any) -> Tokens:
        """Tokenizes a prompt and its completion as the reward model reads them.

        Plain text gets the tokenizer's special tokens, such as BERT's `[CLS]`, unless it has been through the chat
        template or already starts with BOS.

        Args:
            row: The dataset row, which supplies the chat template's arguments and is named in errors.
            prompt: A string or a list of messages.
            completion: The completion, in the same form as the prompt.

        Returns:
            The token ids, as a tuple.

        Raises:
            DatasetError: If there are more tokens than the model's context holds.
        """
        if isinstance(prompt, str):
            text, bos = prompt + completion, self._tokenizer.bos_token
            is_plain = not (self._chat.made(text) or (bos and text.startswith(bos)))
        else:
            if has_calls(messages := continued(prompt, completion)) and not self._knows_tools:
                teach_tools(self._tokenizer)
                self._knows_tools = True
            text, is_plain = self._chat.render(row, messages), False
        tokens = tuple(self._tokenizer(text, add_special_tokens=is_plain, verbose=False)["input_ids"])
        if len(tokens) > (limit := getattr(self._model.config, "max_position_embeddings", None) or len(tokens)):
            raise row.error(f"a prompt and its completion have {len(tokens):,} tokens, but the model takes {limit:,}.")
        return tokens


def _is_classifier(model: Any) -> bool:
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    return isinstance(inner, PreTrainedModel) and not inner.can_generate()


def _load_tokenizer(source: Any) -> Any:
    if isinstance(source, PreTrainedTokenizerBase):
        return source
    if not (name := name_of(source)):
        raise InvalidHyperparameter("The reward model has no tokenizer. Give RewardModel(model, tokenizer).")
    return read_tokenizer(name)
