"""Dense checkpoints on one rank."""

import logging
import re
from functools import partial

import pytest
import torch

import lowprec
from lowprec.formats.recipes import RECIPES
from tests.helpers.support import DEVICE
from tests.serving.engines import (
    DTYPE,
    ON_CPU,
    OPTIONS,
    PROMPTS,
    assert_follows,
    assert_same_tokens,
    calibration,
    engine,
    fuse_as_on,
    generated,
    mixture,
    model_of,
    reference,
    sample,
    saved,
    toy,
)
from tests.serving.weights import assert_same_layers

LAYER = "model.layers.0"


def in_recipes(recipes):
    """Two to a block: one for its attention, and one for its MLP."""
    parts = [f"layers.{block}.{part}" for block in range(len(recipes) // 2) for part in ("self_attn", "mlp")]
    model = toy(num_hidden_layers=len(recipes) // 2)
    return lowprec.quantize_model(model, dict(zip(parts, recipes, strict=True)), calibration=calibration())


@pytest.mark.parametrize("recipes", [list(RECIPES)[start::3] for start in range(3)], ids="+".join)
def test_every_recipe_gives_the_tokens_of_transformers(recipes, tmp_path):
    lowprec.save(in_recipes(recipes), tmp_path)
    model = reference(tmp_path)
    with engine(tmp_path) as llm:
        assert_same_layers(llm, model)
        assert_same_tokens(llm, model)


def test_the_mix_that_choose_recipes_finds_gives_the_tokens_of_transformers(tmp_path):
    model = toy()
    recipes = lowprec.choose_recipes(model, calibration(), bits=6)
    assert len(set(recipes.values())) == 2
    lowprec.save(lowprec.quantize_model(model, recipes), tmp_path)
    with engine(tmp_path) as llm:
        assert_same_tokens(llm, reference(tmp_path))


def as_fbgemm(checkpoint):
    with checkpoint.config() as config:
        config["quantization_config"] = {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["lm_head"]}


def as_quark(checkpoint):
    blocks = {"dtype": "fp4", "qscheme": "per_group", "group_size": 16}
    steps = [blocks, {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}]
    layer = {"weight": steps, "input_tensors": [blocks | {"is_dynamic": True}, steps[1]]}
    with checkpoint.config() as config:
        config["quantization_config"] = {
            "quant_method": "quark",
            "global_quant_config": layer,
            "exclude": ["lm_head"],
        }
    with checkpoint.tensors() as tensors:
        for name in [name for name in tensors if name.endswith("input_scale")]:
            tensors[f"{name}_2"] = tensors.pop(name)


def as_older_modelopt(checkpoint):
    """Only hf_quant_config.json describes it, and each layer's tensors lie in two files."""
    with checkpoint.config() as config:
        del config["quantization_config"]
    checkpoint.split()


@pytest.mark.parametrize(
    ("name", "respell"),
    [
        ("ct-nvfp4", None),
        ("hf-fp8-block", None),
        ("modelopt-nvfp4", as_older_modelopt),
        ("modelopt-nvfp4", as_quark),
        ("ct-fp8-channel-dynamic", as_fbgemm),
    ],
)
def test_other_tools_checkpoints_give_the_tokens_of_transformers(name, respell, tmp_path):
    checkpoint = sample(name, tmp_path)
    if respell:
        respell(checkpoint)
    model = reference(checkpoint.path)
    with engine(checkpoint.path) as llm:
        assert_same_layers(llm, model)
        assert_same_tokens(llm, model)


def with_scales_of_their_own(attention, recipe, input_scales):
    for name, scale in zip(["q_proj", "k_proj", "v_proj"], input_scales, strict=True):
        old = lowprec.nn.Linear.from_linear(getattr(attention, name), recipe)
        scales = (None, scale) if recipe == "nvfp4_w4a4" else (scale, None)
        setattr(attention, name, lowprec.nn.Linear(old.weight, old.bias, old.activations, *scales))


def test_joined_layers_keep_their_own_scales_and_recipes(tmp_path):
    model = toy(attention_bias=True, num_hidden_layers=3, vocab_size=251)
    with_scales_of_their_own(model.model.layers[0].self_attn, "nvfp4_w4a4", [300.0] * 3)
    with_scales_of_their_own(model.model.layers[1].self_attn, "fp8_w8a8_tensor", [0.02, 0.03, 0.02])
    recipes = {
        "2.self_attn.q_proj": "mxfp4_w4a16",
        "2.self_attn.v_proj": "fp8_w8a16",
        "mlp": "fp8_w8a8_tensor",
    }
    lowprec.quantize_model(model, recipes | {"lm_head": "nvfp4_w4a16"}, skip=())
    model = reference(saved(model, tmp_path))
    with engine(tmp_path) as llm:
        formats = assert_same_layers(llm, model)
        assert_same_tokens(llm, model)
    assert [formats[f"{LAYER}.mlp.{name}"] for name in ("up_proj", "down_proj")] == [
        "fp8_token",
        "fp8_tensor",
    ]


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("Qwen3", "nvfp4_w4a16"),
        ("Llama", "fp8_w8a8_block"),
        ("Phi3", "mxfp4_w4a8"),
        ("OPT", "fp8_w8a8_tensor"),
    ],
)
def test_a_recipe_gives_the_values_of_quantize_model(family, recipe, tmp_path):
    toy(family, tie_word_embeddings=True, ffn_dim=256, word_embed_proj_dim=128).save_pretrained(tmp_path)
    skip = ["lm_head", "1.self_attn"]
    model = lowprec.quantize_model(reference(tmp_path), recipe, skip)
    with engine(tmp_path, f"lowprec_{recipe}", additional_config={"lowprec_skip": skip}) as llm:
        assert_same_layers(llm, model)
        assert_same_tokens(llm, model)


@pytest.mark.parametrize(("family", "is_tied"), [("Qwen3", True), ("Llama", True), ("Qwen3", False)])
def test_a_quantized_embedding_stays_quantized(family, is_tied, tmp_path):
    model = toy(family, tie_word_embeddings=is_tied, vocab_size=251)
    saved(
        lowprec.quantize_model(model, "fp8_w8a16", embeddings="nvfp4" if is_tied else "fp8_token"), tmp_path
    )
    model = reference(tmp_path)
    with engine(tmp_path) as llm:
        assert "model.embed_tokens" in assert_same_layers(llm, model)
        assert_same_tokens(llm, model)


@pytest.mark.parametrize(
    ("family", "fields", "fused"),
    [("Qwen3", {}, 9), ("Llama", {"hidden_act": "gelu_pytorch_tanh"}, 3)],
)
def test_fusing_the_quantize_changes_no_layers_output(family, fields, fused, tmp_path):
    recipes = {"layers.0": "fp8_w8a8", "layers.1": "fp8_w8a8_block", "layers.2": "fp8_w8a8_tensor"}
    model = toy(family, num_hidden_layers=3, **fields)
    lowprec.save(lowprec.quantize_model(model, recipes, calibration=calibration()), tmp_path)
    with engine(tmp_path) as llm:
        assert_same_tokens(llm, reference(tmp_path))
        modules = (each for name, each in model_of(llm).named_modules() if not name.endswith("self_attn"))
        producers = [each for each in modules if isinstance(each.forward, partial)]
        assert len(producers) == fused
        for producer in producers:
            _, layer = producer.forward.args
            is_norm = hasattr(producer, "weight")
            x = torch.randn(5, layer.input_size * (1 if is_norm else 2), dtype=DTYPE, device=DEVICE)
            others = [torch.randn_like(x)] if is_norm else [layer] if family == "Llama" else []
            with torch.no_grad():
                results = [
                    call(x.clone(), *others) for call in (producer, partial(type(producer).forward, producer))
                ]
                actual, expected = (layer(each[0] if is_norm else each)[0] for each in results)
            # A last bit of the norm may change one code of a row.
            assert (actual - expected).norm() < (0.01 if ON_CPU else 0.03) * expected.norm()


@pytest.mark.parametrize(
    ("chip", "backend", "is_eager", "is_ours"),
    [
        ("sm_90", "auto", False, True),
        ("sm_90", "auto", True, False),
        ("sm_90", "hopper", False, False),
        ("sm_89", "auto", False, False),
    ],
)
def test_a_weight_only_gemm_follows_our_norm_where_that_gains(
    chip, backend, is_eager, is_ours, tmp_path, monkeypatch
):
    fuse_as_on(chip, monkeypatch)
    saved(lowprec.quantize_model(toy(), "nvfp4_w4a16"), tmp_path)
    options = {"enforce_eager": is_eager, "compilation_config": OPTIONS["compilation_config"] | {"mode": 0}}
    with lowprec.override(lowprec_backend=f"rms_norm_quantize={backend}"), engine(tmp_path, **options) as llm:
        norms = [each for name, each in model_of(llm).named_modules() if name.endswith("layernorm")]
        assert [isinstance(each.forward, partial) for each in norms] == [is_ours] * 4
        assert_same_tokens(llm, reference(tmp_path))


@pytest.mark.parametrize(
    ("family", "act_fn", "gate"), [("Qwen3", "silu", "silu"), ("Llama", "gelu_pytorch_tanh", "gelu_tanh")]
)
def test_a_weight_only_mlp_gets_its_gate_from_its_first_gemm(family, act_fn, gate, tmp_path):
    recipes = {"1.mlp.up_proj": "fp8_w8a16", "*": "nvfp4_w4a16"}
    saved(lowprec.quantize_model(toy(family, hidden_act=act_fn, mlp_bias=True), recipes), tmp_path)
    with engine(tmp_path) as llm:
        assert_same_tokens(llm, reference(tmp_path))
        layers = (each for name, each in model_of(llm).named_modules() if name.endswith("gate_up_proj"))
        assert [layer.quant_method.gate for layer in layers] == [gate, None]


def test_kv_scales_reach_the_fp8_cache(tmp_path):
    checkpoint = sample("modelopt-fp8-kv", tmp_path)
    model = reference(checkpoint.path)
    with engine(checkpoint.path) as llm:
        assert_same_kv_scales(llm, model)
        tokens = generated(llm, PROMPTS[0])
    assert_follows(model, PROMPTS[0], *tokens, past_key_values=lowprec.fp8_cache(model))


def assert_same_kv_scales(llm, model):
    from vllm.model_executor.layers.attention import Attention

    layers = [each for each in model_of(llm).modules() if isinstance(each, Attention)]
    for layer, block in zip(layers, model.model.layers, strict=True):
        scales = block.self_attn.kv_scales
        assert layer.kv_cache_dtype.startswith("fp8")
        assert layer._k_scale.flatten().equal(scales.k_scale) and layer._v_scale.flatten().equal(
            scales.v_scale
        )


@pytest.mark.parametrize("per_head", [False, True])
def test_the_kv_scales_that_save_writes_turn_the_fp8_cache_on(per_head, tmp_path, monkeypatch):
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    model = lowprec.quantize_model(toy(), "fp8_w8a8", calibration=calibration(), kv_cache="fp8")
    if per_head:
        monkeypatch.setattr(CPUAttentionBackend, "supports_per_head_quant_scales", lambda: True)
        for block in model.model.layers:
            block.self_attn.kv_scales = type(block.self_attn.kv_scales)(torch.rand(2), torch.rand(2))
    lowprec.save(model, tmp_path)
    # vLLM makes the model's dtype the default one while it loads.
    with engine(tmp_path, dtype=torch.bfloat16) as llm:
        assert_same_kv_scales(llm, reference(tmp_path))


@pytest.mark.gpu
@pytest.mark.skipif(ON_CPU, reason="the stand-in has no latent attention")
def test_latent_attention_reads_a_quantized_kv_b_proj(tmp_path):
    heads = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "head_dim": 64}
    ranks = {"kv_lora_rank": 512, "q_lora_rank": 128, "num_key_value_heads": 4, "first_k_dense_replace": 2}
    recipes = {"layers.0": "nvfp4_w4a16", "*": "fp8_w8a16"}
    lowprec.save(lowprec.quantize_model(toy("DeepseekV3", **heads, **ranks), recipes), tmp_path)
    with engine(tmp_path) as llm:
        assert_same_tokens(llm, reference(tmp_path))


class TestAfterStartUp:
    @pytest.fixture(scope="class")
    def started(self, tmp_path_factory):
        folder = tmp_path_factory.mktemp("model")
        recipes = {"self_attn": "nvfp4_w4a16", "mlp": "fp8_w8a8_block"}
        lowprec.save(lowprec.quantize_model(toy(), recipes), folder)
        lines = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                logging.getLogger("vllm.lowprec"), "handle", lambda each: lines.append(each.getMessage())
            )
            lowprec.reload()
            with engine(folder) as llm:
                yield llm, reference(folder), lines

    def test_no_request_plans_a_kernel(self, started):
        from lowprec.envconfig import state

        plans = set(state.current().plans)
        for length in (1, 3, 33):
            generated(started[0], list(range(length)))
        assert plans and set(state.current().plans) == plans

    def test_one_line_names_the_backends(self, started):
        (line,) = started[2]
        weight_only = r"(\d+) linear layers? (?:after lowprec's norm )?\(nvfp4 weights, 16-bit input\) on "
        assert sum(map(int, re.findall(weight_only, line))) == 4
        assert (
            "4 linear layers with a fused quantize (fp8_block weights, dynamic fp8_group input) on " in line
        )
        assert ("reference" in line) == ON_CPU

    def test_the_weights_take_the_memory_of_the_checkpoint(self, started):
        llm, model, _ = started

        def size(tensors):
            return sum(each.untyped_storage().nbytes() for each in tensors)

        assert size(model_of(llm).parameters()) <= size(model.parameters())

    def test_the_layouts_are_in_the_key_of_the_compile_cache(self, started):
        assert "lowprec_layers" in str(started[0].llm_engine.vllm_config.compile_factors())


@pytest.mark.parametrize("has_experts", [False, True])
def test_a_lora_adapter_runs_over_the_quantized_layers(has_experts, tmp_path):
    import peft
    from vllm.lora.request import LoRARequest

    model = mixture(mlp_only_layers=[0]) if has_experts else toy()
    saved(lowprec.quantize_model(model, "nvfp4_w4a16"), tmp_path / "base")
    # In an engine without LoRA, the GEMM of `gate_up_proj` applies the activation. Beside experts, some
    # versions of PEFT take its halves for theirs.
    in_mlp = "down" if has_experts else "gate|up|down"
    config = peft.LoraConfig(
        r=8, target_modules=rf".*(q_proj|v_proj|0\.mlp\.({in_mlp})_proj)", init_lora_weights=False
    )
    adapted = peft.get_peft_model(reference(tmp_path / "base"), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    targets = ["qkv_proj", "gate_up_proj", "down_proj"]
    with engine(tmp_path / "base", enable_lora=True, max_lora_rank=8, lora_target_modules=targets) as llm:
        request = LoRARequest("adapter", 1, str(tmp_path / "adapter"))
        assert generated(llm, PROMPTS[0], lora_request=request) != generated(llm, PROMPTS[0])
        assert_same_tokens(llm, adapted, lora_request=request)
