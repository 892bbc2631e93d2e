"""Win back what NVFP4 W4A4 costs a small language model, by fine-tuning it with QATLinear.

    python examples/qat.py [MODEL [STEPS]]

The quantized model learns to predict what the original predicts, on text that the original writes, so
no data set is needed. It is scored on other text: the essay that `lowprec compare` uses.
"""

import copy
import sys
from importlib import resources
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import lowprec

BATCH = 4
LENGTH = 64
LEARNING_RATE = 3e-5


def kl_from(teacher: Any, student: Any, tokens: torch.Tensor) -> torch.Tensor:
    """Mean nats a token."""
    with torch.no_grad():
        expected = teacher(tokens).logits.flatten(0, 1).log_softmax(-1)
    actual = student(tokens).logits.flatten(0, 1).log_softmax(-1)
    return F.kl_div(actual, expected, log_target=True, reduction="batchmean")


def main(name: str = "distilbert/distilgpt2", steps: str = "60") -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    count = int(steps)
    tokenizer = AutoTokenizer.from_pretrained(name)
    teacher = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).eval()
    essay = tokenizer(
        (resources.files("lowprec.evaluation") / "sample.txt").read_text(), return_tensors="pt"
    ).input_ids
    held_out = essay[0, : essay.shape[1] // LENGTH * LENGTH].view(-1, LENGTH).to(device)

    @torch.no_grad()
    def score(model: Any) -> float:
        quantized = lowprec.quantize_model(copy.deepcopy(model), "nvfp4_w4a4", method="nearest")
        return kl_from(teacher, quantized, held_out).item()

    before = score(teacher)
    starts = torch.randint(min(teacher.config.vocab_size, 10_000), (count * BATCH, 1), device=device)
    sampling = {"do_sample": True, "min_length": LENGTH, "max_length": LENGTH, "pad_token_id": 0}
    text = teacher.generate(starts, attention_mask=torch.ones_like(starts), **sampling)

    student = lowprec.nn.prepare_qat(copy.deepcopy(teacher))
    student.get_input_embeddings().requires_grad_(False)
    optimizer = torch.optim.Adam([p for p in student.parameters() if p.requires_grad], LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, count)
    for step, tokens in enumerate(text.split(BATCH), start=1):
        loss = kl_from(teacher, student, tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 10 == 0:
            print(f"step {step}: KL {loss.item():.3f}", flush=True)
    print(f"KL on held-out text in nvfp4_w4a4: {before:.3f} before, {score(student):.3f} after")


if __name__ == "__main__":
    main(*sys.argv[1:])
