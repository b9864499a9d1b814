"""A few greedy completions, which show what a model writes when its trainer samples none."""

import itertools
from collections.abc import Iterable

import numpy as np

from canter.llm.packing import Tokens
from canter.llm.policy import Policy
from canter.runs.samples import Sample

_N_PROMPTS, _MOST_TOKENS = 4, 64


def preview(policy: Policy, prompts: Iterable[Tokens], limit: int | None) -> list[Sample]:
    """Greedy completions of the first few distinct `prompts`, decoded with their special tokens."""
    chosen = list(itertools.islice(dict.fromkeys(prompts), _N_PROMPTS))
    room = policy.context and max(1, policy.context - max(map(len, chosen)))
    n_tokens = min(filter(None, (_MOST_TOKENS, limit, room)))
    completions = policy.generate(chosen, np.zeros((len(chosen), n_tokens), np.float32), 0.0)
    return [
        Sample(prompt=policy.tokenizer.decode(list(prompt)), completion=policy.tokenizer.decode(list(completion)))
        for prompt, completion in zip(chosen, completions, strict=True)
    ]
