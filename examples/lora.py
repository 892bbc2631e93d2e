"""Fine-tune LoRA adapters on a quantized model.

    python examples/lora.py [MODEL [RECIPE [STEPS]]]

The model learns to answer in a house style, from sums that this script makes up, so no data set is
needed. It is scored on sums that it has not seen.
"""

import itertools
import random
import sys
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import lowprec

BATCH, HELD_OUT, LEARNING_RATE = 4, 16, 5e-4
IGNORED = -100  # transformers' label for a token that the loss leaves out


def batch_of(tokenizer: Any, sums: list[tuple[int, int]], device: str) -> dict[str, torch.Tensor]:
    """Only the answers count towards the loss."""
    questions = tokenizer([f"Question: What is {a} plus {b}?\nAnswer:" for a, b in sums]).input_ids
    answers = tokenizer([f" Adding {b} to {a} makes {a + b}, captain." for a, b in sums]).input_ids
    rows = list(zip(questions, answers, strict=True))

    def padded(lists: list[list[int]], filler: int) -> torch.Tensor:
        tensors = [torch.tensor(each, device=device) for each in lists]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler)

    return {
        "input_ids": padded([question + answer for question, answer in rows], 0),
        "labels": padded([[IGNORED] * len(question) + answer for question, answer in rows], IGNORED),
    }


def main(
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", recipe: str = "nvfp4_w4a16", steps: str = "20"
) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    lowprec.quantize_model(model, recipe)
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    model.print_trainable_parameters()

    sums = list(itertools.combinations(range(10, 50), 2))
    random.Random(0).shuffle(sums)
    held_out = batch_of(tokenizer, sums[:HELD_OUT], device)
    training = itertools.cycle(sums[HELD_OUT:])

    @torch.no_grad()
    def score() -> float:
        return model.eval()(**held_out).loss.item()

    before = score()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], LEARNING_RATE)
    model.train()
    for step in range(1, int(steps) + 1):
        loss = model(**batch_of(tokenizer, list(itertools.islice(training, BATCH)), device)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0:
            print(f"step {step}: loss {loss.item():.3f}", flush=True)
    print(f"Held-out loss in {recipe}: {before:.3f} before, {score():.3f} after")


if __name__ == "__main__":
    main(*sys.argv[1:])
