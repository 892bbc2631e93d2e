"""Draw an image with a diffusers pipeline that is quantized while it loads.

    python examples/text_to_image.py "a red fox in the snow" [--model NAME] [--recipe RECIPE]

The denoiser and the text encoders are quantized. On a GPU, each is brought there only while it runs.
"""

from pathlib import Path

import torch
import typer
from diffusers import DiffusionPipeline

import lowprec
from lowprec.integrations.diffusers import LowprecConfig


def main(
    prompt: str,
    model: str = "black-forest-labs/FLUX.1-schnell",
    recipe: str = "fp8_w8a8",
    steps: int = 4,
    size: int = 1024,
    seed: int = 0,
    output: Path = Path("image.png"),
) -> None:
    pipeline = DiffusionPipeline.from_pretrained(
        model, torch_dtype=torch.bfloat16, quantization_config=LowprecConfig(recipe)
    )
    for name, component in pipeline.components.items():
        if getattr(component, "hf_quantizer", None) is not None:
            print(f"{name}\n{lowprec.summary(component)}\n")
    if torch.cuda.is_available():
        pipeline.enable_model_cpu_offload()
    generator = torch.Generator().manual_seed(seed)
    result = pipeline(prompt, height=size, width=size, num_inference_steps=steps, generator=generator)
    result.images[0].save(output)
    print(f"Wrote {output}")


if __name__ == "__main__":
    typer.run(main)
