"""Calling reward functions, and saying which row one failed on."""

import copy
import functools
import inspect
import itertools
import math
import os
import reprlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from transformers import PreTrainedModel

from canter.errors import DatasetError, EnvError, InvalidHyperparameter, NonFiniteError
from canter.llm import background
from canter.llm.messages import Messages, turn
from canter.llm.packing import Tokens
from canter.llm.reward_model import RewardModel
from canter.llm.rewards import exact_match, numeric_answer
from canter.llm.rows import TEMPLATE_COLUMNS, Row, check_alike

RewardFunction: TypeAlias = Callable[..., Any] | str | os.PathLike[str]
_GIVEN = ("prompts", "completions", "completion_ids")


class Completion(NamedTuple):
    """`text` is the assistant's last words. `messages` are all that followed the prompt, in an episode of turns."""

    row: Row
    text: str
    tokens: Tokens
    messages: Messages | None = None


class Judges:
    """Calls reward functions as TRL does, and weights their rewards. `chat` and `allow_missing` are config keys."""

    def __init__(
        self,
        functions: RewardFunction | Sequence[RewardFunction],
        weights: Sequence[float] | None,
        chat: bool | None = None,
        allow_missing: bool = False,
    ) -> None:
        self._chat, self._allows_missing = chat, allow_missing
        listed: list[Any] = list(functions) if isinstance(functions, list | tuple) else [functions]
        if not listed or not all(callable(given) or isinstance(given, str | os.PathLike) for given in listed):
            raise InvalidHyperparameter(
                f"reward_fn must be a function, a reward model or a list of them, got {functions!r}."
            )
        if weights is not None and len(weights) != len(listed):
            raise InvalidHyperparameter(f"reward_weights has {len(weights)} for {len(listed)} reward functions.")
        self._weights = np.ones(len(listed)) if weights is None else np.array(weights)
        listed = list(map(_as_function, listed))
        names = [_name(function) for function in listed]
        self.names = [f"{name}_{i}" if names.count(name) > 1 else name for i, name in enumerate(names)]
        self._functions = dict(zip(self.names, listed, strict=True))
        self._columns: dict[str, None] = {}
        self._admitted: list[Row] = []

    def to(self, device: torch.device) -> None:
        for function in self._functions.values():
            if isinstance(function, RewardModel):
                function.to(device)

    def admit(self, rows: Sequence[Row]) -> None:
        """Note the rows' columns, and refuse now what would otherwise fail in the middle of a run."""
        columns = dict.fromkeys(column for row in rows for column in row.columns if column != "prompt")
        if taken := [name for name in _GIVEN if name in columns]:
            raise DatasetError(f"Rename the column {taken[0]!r}: reward functions get an argument of that name.")
        self._columns |= columns
        self._admitted += rows
        for name, function in self._functions.items():
            try:
                inspect.signature(function).bind(**_accepted(function, dict.fromkeys([*_GIVEN, *columns])))
            except TypeError as error:
                raise rows[0].error(
                    f"cannot call the reward function {name}: {error}. It is given {', '.join([*_GIVEN, *columns])}."
                ) from error
            if isinstance(function, RewardModel):
                function.encode(rows[0], *self._exchange(Completion(rows[0], "", ()), for_model=True))
            elif function in (exact_match, numeric_answer):
                blanks = [Completion(row, "", ()) for row in rows]
                try:
                    self._rewards(name, blanks, self._ask(name, blanks))
                except EnvError as error:
                    raise DatasetError(str(error)) from error.__cause__
            elif not self._allows_missing:
                read = [column for column in _accepted(function, self._columns) if column not in TEMPLATE_COLUMNS]
                advice = f" The reward function {name} is given it; if it expects gaps, set allow_missing_values=true."
                check_alike(self._admitted, read, advice)

    def scores(self, completions: Sequence[Completion]) -> np.ndarray:
        """`[completions, functions]`, with NaN where a function gave None."""
        if not completions:
            return np.empty((0, len(self.names)))
        asked: dict[str, Future[Any]] = {}
        try:
            for name in self.names:
                asked[name] = self._ask(name, completions)
            return np.array([self._rewards(name, completions, answer) for name, answer in asked.items()]).T
        finally:
            for answer in asked.values():
                answer.cancel()

    def total(self, scores: np.ndarray) -> np.ndarray:
        """The weighted sum of the scores that there are, or NaN if there are none."""
        return np.where(np.isnan(scores).all(axis=1), np.nan, np.nansum(scores * self._weights, axis=1))

    def _rewards(self, name: str, completions: Sequence[Completion], answer: Future[Any]) -> list[float]:
        try:
            result = answer.result()
        except Exception as error:
            where, cause = self._culprit(name, completions) or (_places(completions), error)
            raise EnvError(f"The reward function {name} raised {cause!r} on {where}.") from cause
        values = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(values, list | tuple) or len(values) != len(completions):
            found = f"{len(values)} rewards" if isinstance(values, list | tuple) else reprlib.repr(result)
            raise EnvError(
                f"The reward function {name} must return a list of {len(completions)} rewards, one for each "
                f"completion, but returned {found} on {_places(completions)}."
            )
        return [_number(name, value, completion) for value, completion in zip(values, completions, strict=True)]

    def _ask(self, name: str, completions: Sequence[Completion]) -> Future[Any]:
        """An asynchronous function goes on in the background, while the others are asked."""
        function = self._functions[name]
        is_model = isinstance(function, RewardModel)
        rows = [completion.row for completion in completions]
        prompts, said = zip(*(self._exchange(completion, is_model) for completion in completions), strict=True)
        arguments = {
            "prompts": list(prompts),
            "completions": list(said),
            "completion_ids": [list(completion.tokens) for completion in completions],
            **{column: [row.columns[column] if row.has(column) else None for row in rows] for column in self._columns},
        }
        if is_model:
            arguments |= {column: [row.value(column) for row in rows] for column in TEMPLATE_COLUMNS}
        answer: Future[Any] = Future()
        try:
            if inspect.isawaitable(result := function(**_accepted(function, arguments))):
                return background.start(result)
            answer.set_result(result)
        except Exception as error:
            answer.set_exception(error)
        return answer

    def _exchange(self, completion: Completion, for_model: bool) -> tuple[Any, Any]:
        """Copies of the prompt and the completion. `chat` does not change what a function gets: text stays text."""
        prompt = completion.row.text_or_messages("prompt")
        if isinstance(prompt, str) and for_model and (self._chat or completion.messages):
            prompt = turn("user", prompt)
        if completion.messages:
            return prompt, copy.deepcopy(completion.messages)
        return prompt, completion.text if isinstance(prompt, str) else turn("assistant", completion.text)

    def _culprit(self, name: str, completions: Sequence[Completion]) -> tuple[str, Exception] | None:
        """The first row whose completions raise by themselves."""
        for _, of_one_row in itertools.groupby(completions, key=lambda completion: completion.row.place):
            group = list(of_one_row)
            try:
                self._ask(name, group).result()
            except Exception as error:
                return _describe(group[0].row), error
        return None


def _as_function(given: Any) -> Any:
    if isinstance(given, str) and given in (exact_match.__name__, numeric_answer.__name__):
        raise InvalidHyperparameter(f"reward_fn must be a function, not its name: from canter.llm import {given}.")
    is_model = isinstance(given.get_base_model() if hasattr(given, "peft_config") else given, PreTrainedModel)
    return RewardModel(given) if is_model or not callable(given) else given


def _name(function: Any) -> str:
    if isinstance(function, functools.partial):
        return _name(function.func)
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def _accepted(function: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def _number(name: str, value: Any, completion: Completion) -> float:
    try:
        if value is None or math.isfinite(value):
            return math.nan if value is None else float(value)
        kind: type[Exception] = NonFiniteError
    except (TypeError, ValueError, OverflowError):
        kind = EnvError
    raise kind(
        f"The reward function {name} returned {reprlib.repr(value)} for the completion {reprlib.repr(completion.text)} "
        f"of {_describe(completion.row)}. A reward is a finite number, or None to leave the completion unscored."
    )


def _describe(row: Row) -> str:
    prompt = row.text_or_messages("prompt")
    return f"{row.place} (prompt {reprlib.repr(prompt if isinstance(prompt, str) else prompt[-1].get('content'))})"


def _places(completions: Sequence[Completion]) -> str:
    places = list(dict.fromkeys(completion.row.place for completion in completions))
    return "the batch of " + "; ".join(places[:8]) + (f" and {len(places) - 8} more" if len(places) > 8 else "")
