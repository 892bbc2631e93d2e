"""Embed sentences with a quantized all-MiniLM-L6-v2, and compare a GPU's result with the CPU's.

    python examples/sentence_embeddings.py [MODEL]

Each recipe is set beside the unquantized model. On a GPU it is also set beside the same recipe on the
CPU, which runs the reference backend, both layer by layer and from end to end.
"""

import copy
import sys
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

import lowprec

RECIPES = (
    "fp8_w8a16",
    "fp8_w8a8",
    "fp8_w8a8_tensor",
    "fp8_w8a8_block",
    "nvfp4_w4a16",
    "nvfp4_w4a4",
    "mxfp4_w4a16",
    "mxfp4_w4a8",
    "mxfp4_w4a8_token",
    "mxfp4_w4a4",
    "mxfp8_w8a16",
    "mxfp8_w8a8",
)
# Each sentence means nearly the same as its partner.
PAIRS = (
    ("The ferry leaves at high tide.", "The boat departs when the water is at its highest."),
    ("She repaired the bicycle's chain.", "A woman fixed her bike."),
    ("Interest rates rose again in March.", "Borrowing became more expensive this spring."),
    ("The soup needs more salt.", "This broth tastes bland."),
    ("Our telescope found a distant galaxy.", "Astronomers observed stars far across the universe."),
    ("The puppy chewed my shoe.", "A young dog ruined my footwear."),
)
# One step of bfloat16 is at most this share of a value.
BF16_STEP = 2**-7


def embed(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    batch = {name: value.to(model.device) for name, value in batch.items()}
    tokens = model(**batch).last_hidden_state.float() * batch["attention_mask"][..., None]
    return torch.nn.functional.normalize(tokens.sum(1), dim=-1).cpu()


def distance(a: torch.Tensor, b: torch.Tensor) -> float:
    """The largest relative error of a row."""
    a, b = a.cpu().float(), b.cpu().float()
    return ((a - b).norm(dim=-1) / b.norm(dim=-1)).max().item()


def pairs_found(embeddings: torch.Tensor) -> int:
    nearest = (embeddings[0::2] @ embeddings[1::2].T).argmax(1)
    return int((nearest == torch.arange(len(PAIRS))).sum())


def compare_layers(model: Any, twin: Any, batch: dict[str, torch.Tensor]) -> tuple[float, set[str | None]]:
    """Give each layer of `twin`, on the CPU, the input that its counterpart saw on the GPU."""
    errors = []
    backends = set()
    twins = dict(zip(model.modules(), twin.modules(), strict=True))

    def check(layer: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        (x,) = inputs
        errors.append(distance(output, twins[layer](x.cpu())))
        backends.add(lowprec.explain(lowprec.linear, x, layer.weight, layer.bias, layer.activations).backend)
        if layer.activations:
            backends.add(lowprec.explain(lowprec.quantize, x, layer.activations).backend)

    for layer in model.modules():
        if isinstance(layer, lowprec.nn.Linear):
            layer.register_forward_hook(check)
    embed(model, batch)
    return max(errors), backends


@torch.no_grad()
def main(name: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
    sentences = [sentence for pair in PAIRS for sentence in pair]
    batch = dict(AutoTokenizer.from_pretrained(name)(sentences, padding=True, return_tensors="pt"))
    original = AutoModel.from_pretrained(name, dtype=torch.bfloat16).eval()
    expected = embed(original, batch)
    has_gpu = torch.cuda.is_available()
    if has_gpu:
        drift = distance(embed(copy.deepcopy(original).cuda(), batch), expected)
        print(f"unquantized: GPU from CPU {drift:.4f}")

    for recipe in RECIPES:
        on_cpu = lowprec.quantize_model(copy.deepcopy(original), recipe, method="nearest")
        embeddings = cpu_embeddings = embed(on_cpu, batch)
        against_cpu = ""
        if has_gpu:
            on_gpu = lowprec.quantize_model(copy.deepcopy(original).cuda(), recipe, method="nearest")
            embeddings = embed(on_gpu, batch)
            layer_error, backends = compare_layers(on_gpu, on_cpu, batch)
            drift = distance(embeddings, cpu_embeddings)
            # Another attention routine changes only roundings, and shows how far those alone carry.
            on_cpu.set_attn_implementation("eager")
            rounding = distance(embed(on_cpu, batch), cpu_embeddings)
            against_cpu = (
                f"; GPU from CPU {drift:.4f} (rounding alone {rounding:.4f}), in one layer {layer_error:.4f}"
                f"; on {' and '.join(sorted(map(str, backends)))}"
            )
            if not (layer_error < BF16_STEP and drift < 2 * rounding) or "reference" in backends:
                sys.exit(f"{recipe} fails{against_cpu}")
        found = f"{pairs_found(embeddings)} of {len(PAIRS)} pairs found"
        print(f"{recipe}: {found}; from the original {distance(embeddings, expected):.4f}{against_cpu}")


if __name__ == "__main__":
    main(*sys.argv[1:])
