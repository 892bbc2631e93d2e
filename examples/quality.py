"""Score methods, recipes and size budgets by their KL from the original, on five unlike texts.

    apt install fortunes-min
    python examples/quality.py nvfp4_w4a16:nearest nvfp4_w4a16:refine nvfp4_w4a16:refine:self 5.5

A row is RECIPE[:METHOD[:self]], and a number in the recipe's place is a budget for choose_recipes. The
calibration text is the start of Python's language reference. The texts that are scored come with Python and
Debian: the middle of that reference, argparse.py, the GPL, quotations from novels, and lowprec's own essay.
"""

import argparse
import copy
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lowprec
from lowprec.ptq.own_text import own_text

WINDOW = 512
REFERENCE = "\n".join(topics.values())
FILES = (
    Path(argparse.__file__),
    Path("/usr/share/common-licenses/GPL-3"),
    Path("/usr/share/games/fortunes/literature"),
    Path(lowprec.__file__).parent / "evaluation/sample.txt",
)


def windows(text: str, tokenizer: Any, count: int) -> list[torch.Tensor]:
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=count).input_ids
    return list(tokens.split(WINDOW, 1))


def quantized(original: Any, row: str, calibration: list[torch.Tensor]) -> Any:
    name, method, source = (*row.split(":"), "", "")[:3]
    model = copy.deepcopy(original)
    # As calibration="self" does, but with as many tokens as the other rows get.
    batches = own_text(model, sum(each.numel() for each in calibration)) if source else calibration
    recipe = lowprec.choose_recipes(model, batches, float(name)) if name[0].isdigit() else name
    is_calibrated = source or method in ("gptq", "refine")
    return lowprec.quantize_model(
        model, recipe, method=method or "search", calibration=batches if is_calibrated else None
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--tokens", type=int, default=1024, help="of each text")
    parser.add_argument("--calibration-tokens", type=int, default=4096)
    parser.add_argument("--files", type=Path, nargs="+", default=FILES, help="to score beside the reference")
    options = parser.parse_args()

    middle = len(REFERENCE) // 2
    texts = {"reference": REFERENCE[middle:]} | {file.name: file.read_text("utf-8") for file in options.files}
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    scored = [windows(text, tokenizer, options.tokens) for text in texts.values()]
    calibration = windows(REFERENCE[:middle], tokenizer, options.calibration_tokens)
    has_gpu = torch.cuda.is_available()
    original = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    original.to("cuda" if has_gpu else "cpu")

    print("| Row |", " | ".join(texts), "| Mean | Seconds |" + " Peak GiB |" * has_gpu)
    for row in options.rows:
        if has_gpu:
            torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated() if has_gpu else 0
        start = time.perf_counter()
        model = quantized(original, row, calibration)
        costs = [f"{time.perf_counter() - start:.0f}"]
        if has_gpu:
            costs.append(f"{(torch.cuda.max_memory_allocated() - held) / 2**30:.1f}")
        kls = [lowprec.compare(original, model, batches, layers=False).kl or 0.0 for batches in scored]
        cells = [f"{kl:#.3g}" for kl in (*kls, sum(kls) / len(kls))]
        print("|", " | ".join([row, *cells, *costs]), "|", flush=True)
        del model


if __name__ == "__main__":
    main()
