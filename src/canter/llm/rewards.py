"""The built-in reward functions. Each compares the assistant's last message with the row's `answer`."""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from canter.llm.messages import is_missing

# A minus after a word, number or bracket subtracts, and a comma counts only before exactly three digits.
_NUMBER = re.compile(r"((?<![\w)])-)?\$?((?:\d{1,3}(?:,\d{3}(?!\d))+|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def exact_match(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float]:
    """A reward function that gives 1 if a completion equals the row's answer, ignoring surrounding whitespace.

    Args:
        completions: The completions, each a string or a list of messages. Of messages, the assistant's last is read.
        answer: The dataset's `answer` column: a string or a number for each completion.
        **_: Other columns, which are ignored.

    Returns:
        1.0 or 0.0 for each completion.

    Raises:
        ValueError: If an answer is missing, or is neither text nor a number.
    """
    return [
        float(_text(given).strip() == _text(right).strip()) for given, right in zip(completions, answer, strict=True)
    ]


def numeric_answer(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float]:
    """A reward function that gives 1 if the last number in a completion equals the row's answer.

    Numbers are compared by value, so "$1,200.00" matches 1200.

    Args:
        completions: The completions, each a string or a list of messages. Of messages, the assistant's last is read.
        answer: The dataset's `answer` column: for each completion a number, or text that ends in `#### number` as
            GSM8K's answers do.
        **_: Other columns, which are ignored.

    Returns:
        1.0 or 0.0 for each completion.

    Raises:
        ValueError: If an answer is not a number and does not end in `#### number`.
    """
    rights = [_answer_value(right) for right in answer]
    return [float(_last_number(_text(given)) == right) for given, right in zip(completions, rights, strict=True)]


def _text(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list) and value and all(isinstance(message, dict) for message in value):
        # An episode may end on a tool's result, which is not the model's answer.
        said = (
            message.get("content") for message in reversed(value) if message.get("role", "assistant") == "assistant"
        )
        return next(said, "") or ""
    if not isinstance(value, str | int | float | Decimal) or is_missing(value):
        raise ValueError(f"the answer must be text or a number, got {value!r}")
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)  # Tables save 4 as 4.0.


def _answer_value(answer: Any) -> Decimal | None:
    text = f"{Decimal(str(answer)):f}" if isinstance(answer, float) else _text(answer).rpartition("####")[2].strip()
    if not _NUMBER.fullmatch(text):
        raise ValueError(f"the answer must be a number, or end in '#### number', got {text!r}")
    return _last_number(text)


def _last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    return Decimal("".join(found[-1]).replace(",", "")) if found else None
