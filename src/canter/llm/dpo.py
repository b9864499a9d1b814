"""Direct Preference Optimization (arXiv:2305.18290)."""

from collections.abc import Callable, Mapping, Sequence

import torch

from canter.llm.base import LanguageTrainer
from canter.llm.config import DPOConfig
from canter.llm.encoding import Encoder, Pair
from canter.llm.learner import in_batches
from canter.llm.packing import Reply, in_order
from canter.llm.rows import Row
from canter.primitives.language_losses import DpoLoss, dpo_loss
from canter.runs.progress import show_progress


class DPOTrainer(LanguageTrainer[DPOConfig, Pair]):
    """Direct Preference Optimization (DPO) of a causal language model on pairs of a chosen and a rejected reply.

    With `p` the model's probability of a reply and `ref` the reference model's, a pair's default loss is:

        h = log(p(chosen) / ref(chosen)) - log(p(rejected) / ref(rejected))
        loss = -log(sigmoid(beta * h))

    The constructor scores every reply with the reference model once, so training keeps no second model in memory. The
    paper is Rafailov et al., 2023 (arXiv:2305.18290).

    Args:
        dataset: Rows with `chosen`, `rejected` and usually `prompt`. Pass a JSONL, JSON, Parquet, CSV or TSV file, a
            list of dicts, a pandas, Polars or Arrow table, or one split of a `datasets.Dataset`.
    """

    _algorithm = "dpo"

    def evaluate(self) -> dict[str, float]:
        """Evaluates the model on the pairs of `eval_dataset`.

        Returns:
            `loss`; `margin`, the chosen reply's mean lead in implicit reward; and `accuracy`, the fraction of pairs in
            which the chosen reply leads. A tie counts as wrong.

        Raises:
            InvalidHyperparameter: If the trainer has no `eval_dataset`.
        """
        pairs = self._evaluation_examples()
        sums = self._score(pairs, lambda replies: self._policy.log_probs(replies)[0], "evaluation", progress=False)
        config = self._now()
        loss = _preference_loss(pairs, sums, self._held_out_reference, config)
        total = loss.total + _sft_term(sums, _chosen_tokens(pairs), config)
        return {"loss": float(total), "accuracy": float(loss.accuracy), "margin": float(loss.margin)}

    def _admit(self, rows: Sequence[Row], held_out: Sequence[Row]) -> None:
        for row in (*rows, *held_out):
            row.text_or_messages("chosen")
            row.text_or_messages("rejected")

    def _encode(self, encoder: Encoder, rows: Sequence[Row]) -> list[Pair]:
        return encoder.pairs(rows, self._config.allow_empty_replies)

    def _fix_reference(self, stored: Mapping[str, torch.Tensor]) -> None:
        score = self._policy.reference_log_probs
        self._held_out_reference = self._score(self._held_out, score, "held-out reference", self._progress)
        if "reference" in stored:
            self._reference = stored["reference"].clone()
        elif self._policy.bf16:
            self._reference = self._score_as_trained()
        else:
            self._reference = self._score(self._examples, score, "reference", self._progress)
        self._policy.forget_reference()

    def _own_tensors(self) -> dict[str, torch.Tensor]:
        return {"reference": self._reference}

    def _learn(self, batch: Sequence[int], config: DPOConfig) -> dict[str, float]:
        totals = torch.zeros(3, device=self._policy.device)
        n_tokens = _chosen_tokens([self._examples[index] for index in batch])
        for part in self._micro_batches(batch):
            pairs = [self._examples[index] for index in part]
            sums = self._policy.log_probs(_replies(pairs))[0].sum(-1).view(-1, 2)
            loss = _preference_loss(pairs, sums, self._reference[list(part)], config)
            share = len(part) / len(batch)
            total = share * loss.total + _sft_term(sums, n_tokens, config)
            total.backward()
            totals += torch.stack([total.detach(), share * loss.accuracy, share * loss.margin])
        self._processes.add_up([totals])
        metrics = dict(zip(("loss", "accuracy", "margin"), totals.tolist(), strict=True))
        return metrics | {"grad_norm": self._optimizer.update(config, metrics["loss"], self._steps + 1)}

    def _micro_batches(self, batch: Sequence[int]) -> list[Sequence[int]]:
        ordered = sorted(batch, key=lambda index: self._examples[index][:3])
        return list(in_batches(self._processes.share(ordered), self._config.micro_batch_size))

    @torch.no_grad()
    def _score(
        self,
        pairs: Sequence[Pair],
        log_probs: Callable[[Sequence[Reply]], torch.Tensor],
        title: str,
        progress: bool | None,
    ) -> torch.Tensor:
        """`[pairs, 2]`, on the CPU. Each distinct reply is scored once, beside others to its prompt."""
        replies = in_order(set(_replies(pairs)))
        own = self._processes.share(replies)
        sums: list[float] = []
        with show_progress(title, len(own), progress if own else False) as report:
            for part in in_batches(own, 2 * self._config.micro_batch_size):
                sums += log_probs(part).sum(-1).tolist()
                report(len(sums), {})
        sum_of = dict(zip(replies, self._processes.gather(sums), strict=True))
        return torch.tensor([sum_of[reply] for reply in _replies(pairs)]).view(-1, 2)

    def _score_as_trained(self) -> torch.Tensor:
        """The reference's sums in the first epoch's micro-batches, since bfloat16 rounds each layout otherwise."""
        sums: list[tuple[int, list[float]]] = []
        with show_progress("reference", self._batches.per_epoch, self._progress) as report:
            for step in range(self._batches.per_epoch):
                for part in self._micro_batches(self._batches.at(step)):
                    found = self._policy.reference_log_probs(_replies([self._examples[index] for index in part]))
                    sums += zip(part, found.sum(-1).view(-1, 2).tolist(), strict=True)
                report(step + 1, {})
        return torch.tensor([pair for _, pair in sorted(self._processes.gather(sums))])


def _replies(pairs: Sequence[Pair]) -> list[Reply]:
    return [reply for pair in pairs for reply in pair.replies]


def _chosen_tokens(pairs: Sequence[Pair]) -> int:
    return sum(pair.replies[0].n_trained for pair in pairs)


def _preference_loss(pairs: Sequence[Pair], sums: torch.Tensor, reference: torch.Tensor, config: DPOConfig) -> DpoLoss:
    chosen, rejected = sums.new_tensor([reply.n_trained for reply in _replies(pairs)]).view(-1, 2).T
    return dpo_loss(
        *sums.T,
        *reference.to(sums.device).T,
        beta=config.beta,
        label_smoothing=config.label_smoothing,
        loss_type=config.loss_type,
        lengths=(chosen, rejected) if config.loss_type == "ipo" else None,
    )


def _sft_term(sums: torch.Tensor, n_tokens: int, config: DPOConfig) -> torch.Tensor:
    """These pairs' part of a mean over `n_tokens` chosen tokens."""
    return -config.sft_weight * sums[:, 0].sum() / n_tokens
