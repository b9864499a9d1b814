"""SFT and then GRPO on word problems, with a calculator and, as a control, without one.

docs/tutorials/calculator.md goes through it step by step. To run it all: python examples/calculator.py [SEED]
"""

import math
import random
import re
import sys
from fractions import Fraction

from transformers.utils import get_json_schema

from canter.llm import GRPOTrainer, SFTTrainer, complete, numeric_answer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
N_HELD_OUT = 200
SFT = {"total_steps": 16, "learning_rate": 1e-3}
GRPO = {"total_steps": 24, "batch_size": 4, "learning_rate": 4e-4, "beta": 0}
LIMITS = {"max_completion_length": 96, "max_turns": 2}

WORDINGS = {
    "+": [
        "A shop has {a} {things} and gets {b} more. How many has it now?",
        "{name} has {a} red {things} and {b} blue ones. How many is that in all?",
    ],
    "-": [
        "A shop has {a} {things} and sells {b}. How many are left?",
        "{name} needs {a} {things} and has {b}. How many are missing?",
    ],
    "*": [
        "A shop has {a} boxes of {b} {things} each. How many {things} is that?",
        "{name} makes {a} {things} a day for {b} days. How many is that in all?",
    ],
    "/": [
        "A shop divides {a} {things} equally among {b} boxes. How many are in each?",
        "{name} packs {a} {things}, {b} to a bag. How many bags is that?",
    ],
}


def calculator(expression: str) -> str:
    """Does arithmetic.

    Args:
        expression: Two whole numbers with +, -, * or / between them.
    """
    if not (found := re.fullmatch(r" *(\d{1,12}) *([-+*/]) *(\d{1,12}) *", expression)):
        raise ValueError(f"cannot read {expression!r}")
    a, sign, b = Fraction(found[1]), found[2], Fraction(found[3])
    return str(a + b if sign == "+" else a - b if sign == "-" else a * b if sign == "*" else a / b)


def questions(count, signs, rng):
    """`count` word problems with random numbers, as dataset rows. They cycle through the operators in `signs`."""
    rows = []
    for sign in (signs * count)[:count]:
        a, b = rng.randint(1000, 9999), rng.randint(100, 999)
        a, b = {"*": (b, a % 88 + 12), "/": (b * (a % 88 + 12), a % 88 + 12)}.get(sign, (a, b))
        words = {"name": rng.choice(["Ann", "Omar", "Li", "Eva"]), "things": rng.choice(["pens", "cups", "nails"])}
        question, expression = rng.choice(WORDINGS[sign]).format(a=a, b=b, **words), f"{a} {sign} {b}"
        prompt = [{"role": "user", "content": question}]
        rows.append({"prompt": prompt, "answer": calculator(expression), "expression": expression, "sign": sign})
    return rows


def make_datasets(seed):
    """Questions for SFT (+ and - only), questions for GRPO, and held-out questions whose numbers are in neither."""
    rng = random.Random(seed)
    sft_rows, grpo_rows = questions(128, "+-", rng), questions(96, "+-*/", rng)
    seen = {row["expression"] for row in sft_rows + grpo_rows}
    unseen = [row for row in questions(2 * N_HELD_OUT, "+-*/", rng) if row["expression"] not in seen]
    return sft_rows, grpo_rows, unseen[:N_HELD_OUT]


def demonstration(row, tools):
    """A conversation for SFT. The assistant calls the calculator and then answers, or without tools just answers."""
    answer = {"role": "assistant", "content": row["answer"]}
    if not tools:
        return {"messages": [*row["prompt"], answer]}
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": row["expression"]}}}
    use = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": row["answer"]}]
    return {"messages": [*row["prompt"], *use, answer], "tools": [get_json_schema(tool) for tool in tools]}


def report(label, model, rows, tools):
    """Prints the accuracy of greedy answers with its standard error, and then the accuracy for each operator."""
    results = complete(model, rows, LIMITS, tools=tools)
    right = numeric_answer([result.completion for result in results], [row["answer"] for row in rows])
    accuracy, line = sum(right) / len(right), ""
    for sign in WORDINGS:
        own = [score for score, row in zip(right, rows, strict=True) if row["sign"] == sign]
        line += f"   {sign} {sum(own) / len(own):4.0%}"
    print(f"{label:30} {accuracy:6.1%} +- {math.sqrt(accuracy * (1 - accuracy) / len(right)):4.1%}{line}", flush=True)


def main(seed=0):
    sft_rows, grpo_rows, held_out = make_datasets(seed)
    for name, tools in (("calculator", [calculator]), ("control", None)):
        report(f"{name}, before training", MODEL, held_out, tools)
        sft, grpo = f"runs/{name}-sft", f"runs/{name}-grpo"
        SFTTrainer(MODEL, [demonstration(row, tools) for row in sft_rows], SFT, seed, log_dir=sft).train()
        report(f"{name}, after SFT", sft, held_out, tools)
        GRPOTrainer(sft, grpo_rows, numeric_answer, GRPO | LIMITS, seed, tools=tools, log_dir=grpo).train()
        report(f"{name}, after GRPO", grpo, held_out, tools)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
