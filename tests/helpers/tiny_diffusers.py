"""Tiny diffusers models and a tiny pipeline, built from configs."""

from typing import NamedTuple

import diffusers
import tokenizers
import torch
import transformers

import lowprec


class Architecture(NamedTuple):
    model_class: type
    config: dict
    inputs: dict  # a tuple is the shape of a random tensor


ARCHITECTURES = {
    "flux": Architecture(
        diffusers.FluxTransformer2DModel,
        {
            "in_channels": 16,
            "num_layers": 1,
            "num_single_layers": 1,
            "attention_head_dim": 32,
            "num_attention_heads": 2,
            "joint_attention_dim": 32,
            "pooled_projection_dim": 32,
            "axes_dims_rope": (8, 12, 12),
        },
        {
            "hidden_states": (1, 16, 16),
            "encoder_hidden_states": (1, 8, 32),
            "pooled_projections": (1, 32),
            "timestep": (1,),
            "img_ids": (16, 3),
            "txt_ids": (8, 3),
        },
    ),
    "sd3": Architecture(
        diffusers.SD3Transformer2DModel,
        {
            "sample_size": 8,
            "in_channels": 4,
            "out_channels": 4,
            "num_layers": 2,
            "attention_head_dim": 16,
            "num_attention_heads": 2,
            "joint_attention_dim": 32,
            "caption_projection_dim": 32,
            "pooled_projection_dim": 32,
            "pos_embed_max_size": 8,
        },
        {
            "hidden_states": (1, 4, 8, 8),
            "encoder_hidden_states": (1, 8, 32),
            "pooled_projections": (1, 32),
            "timestep": (1,),
        },
    ),
    "unet": Architecture(
        diffusers.UNet2DConditionModel,
        {
            "block_out_channels": (32, 32),
            "layers_per_block": 1,
            "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
            "up_block_types": ("UpBlock2D", "UpBlock2D"),
            "cross_attention_dim": 48,
            "attention_head_dim": 2,
        },
        {"sample": (1, 4, 8, 8), "timestep": (1,), "encoder_hidden_states": (1, 8, 48)},
    ),
    "wan": Architecture(
        diffusers.WanTransformer3DModel,
        {
            "num_attention_heads": 2,
            "attention_head_dim": 16,
            "in_channels": 4,
            "out_channels": 4,
            "text_dim": 32,
            "freq_dim": 32,
            "ffn_dim": 64,
            "num_layers": 2,
            "rope_max_seq_len": 16,
        },
        {"hidden_states": (1, 4, 1, 8, 8), "timestep": (1,), "encoder_hidden_states": (1, 8, 32)},
    ),
}


def tiny(name, **changes):
    torch.manual_seed(0)
    model_class, config, _ = ARCHITECTURES[name]
    return model_class(**config | changes).eval()


def inputs_of(model, device="cpu"):
    shapes = next(each.inputs for each in ARCHITECTURES.values() if isinstance(model, each.model_class))
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.randn(shape, generator=generator).to(device, model.dtype)
        for name, shape in shapes.items()
    }


@torch.no_grad()
def output_of(model, device="cpu"):
    output = model(**inputs_of(model, device))[0]
    assert output.isfinite().all()
    return output


def quantized_layers(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, lowprec.nn.Linear)}


def assert_same_bytes(model, expected):
    assert quantized_layers(model)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def _tokenizer():
    words = {word: index for index, word in enumerate(["<pad>", "<unk>", "a", "red", "fox"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", model_max_length=8
    )


def tiny_pipeline():
    transformer = tiny("flux")
    clip = transformers.CLIPTextConfig(
        vocab_size=8,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=2,
    )
    t5 = transformers.T5Config(vocab_size=8, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
    pipeline = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(block_out_channels=(32,), shift_factor=0.1).eval(),
        text_encoder=transformers.CLIPTextModel(clip).eval(),
        tokenizer=_tokenizer(),
        text_encoder_2=transformers.T5EncoderModel(t5).eval(),
        tokenizer_2=_tokenizer(),
        transformer=transformer,
    )
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def quantized_pipeline(recipe="nvfp4_w4a16"):
    pipeline = tiny_pipeline()
    for model in (pipeline.transformer, pipeline.text_encoder, pipeline.text_encoder_2):
        lowprec.quantize_model(model, recipe)
    return pipeline


def image_of(pipeline):
    image = pipeline(
        "a red fox",
        height=8,
        width=8,
        num_inference_steps=2,
        max_sequence_length=8,
        generator=torch.Generator().manual_seed(0),
        output_type="pt",
    ).images
    assert image.isfinite().all()
    return image
