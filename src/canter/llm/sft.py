"""Supervised fine-tuning."""

from collections.abc import Mapping, Sequence

import torch

from canter.llm.base import LanguageTrainer
from canter.llm.config import SFTConfig
from canter.llm.encoding import Encoder
from canter.llm.learner import in_batches
from canter.llm.packing import Reply, in_order
from canter.llm.rows import Row


class SFTTrainer(LanguageTrainer[SFTConfig, Reply]):
    """Supervised fine-tuning (SFT) of a causal language model on example replies.

    The loss is the mean negative log-probability of a batch's trained tokens: those of the assistant's messages, of the
    completion, or of the whole text, with the token that ends each. Examples are packed, and do not attend to each
    other.

    Args:
        dataset: Rows with `messages`, or `prompt` and `completion`, or `text`. Pass a JSONL, JSON, Parquet, CSV or TSV
            file, a list of dicts, a pandas, Polars or Arrow table, or one split of a `datasets.Dataset`.
        reference_model: Must be None, since SFT has no reference model.
    """

    _algorithm = "sft"

    @torch.no_grad()
    def evaluate(self) -> dict[str, float]:
        """Evaluates the model on `eval_dataset`.

        Returns:
            `loss`, the mean over the trained tokens, and `accuracy`, the fraction of them that were the model's most
            likely token.

        Raises:
            InvalidHyperparameter: If the trainer has no `eval_dataset`.
        """
        examples = self._evaluation_examples()
        totals = torch.zeros(2, device=self._policy.device)
        for part in self._micro_batches(examples):
            log_probs, hits = self._policy.predictions(part)
            totals += torch.stack([-log_probs.sum(), hits.sum()])
        self._processes.add_up([totals])
        loss, accuracy = (totals / sum(example.n_trained for example in examples)).tolist()
        return {"loss": loss, "accuracy": accuracy}

    def _admit(self, rows: Sequence[Row], held_out: Sequence[Row]) -> None:
        """The encoder checks the rows."""

    def _encode(self, encoder: Encoder, rows: Sequence[Row]) -> list[Reply]:
        return encoder.demonstrations(rows)

    def _fix_reference(self, stored: Mapping[str, torch.Tensor]) -> None:
        """SFT has no reference model."""

    def _learn(self, batch: Sequence[int], config: SFTConfig) -> dict[str, float]:
        examples = [self._examples[index] for index in batch]
        n_tokens = sum(example.n_trained for example in examples)
        total = torch.zeros(1, device=self._policy.device)
        for part in self._micro_batches(examples):
            loss = -self._policy.log_probs(part)[0].sum() / n_tokens
            loss.backward()
            total += loss.detach()
        self._processes.add_up([total])
        grad_norm = self._optimizer.update(config, total.item(), self._steps + 1)
        return {"loss": total.item(), "trained_tokens": n_tokens, "grad_norm": grad_norm}

    def _micro_batches(self, examples: Sequence[Reply]) -> list[Sequence[Reply]]:
        return list(in_batches(self._processes.share(in_order(examples)), self._config.micro_batch_size))
