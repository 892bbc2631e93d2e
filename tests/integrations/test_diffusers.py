"""Quantizing diffusers models and pipelines while they load, saving them, and loading them again."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import lowprec
from lowprec.formats.recipes import RECIPES

diffusers = pytest.importorskip("diffusers")

from lowprec.integrations.diffusers import LowprecConfig, disable, enable  # noqa: E402
from tests.helpers.tiny_diffusers import (  # noqa: E402
    ARCHITECTURES,
    assert_same_bytes,
    image_of,
    inputs_of,
    output_of,
    quantized_layers,
    tiny,
    tiny_pipeline,
)

Flux = diffusers.FluxTransformer2DModel
WEIGHTS = "diffusion_pytorch_model.safetensors"
TO_Q = "transformer_blocks.0.attn.to_q"
QUANTIZED_COMPONENTS = {"transformer", "text_encoder", "text_encoder_2"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("diffusers")
    for name in ARCHITECTURES:
        tiny(name).save_pretrained(root / name, max_shard_size="50KB")
    tiny_pipeline().save_pretrained(root / "pipeline")
    return root


@pytest.fixture
def saved(tmp_path):
    model = lowprec.quantize_model(tiny("flux"), "nvfp4_w4a16")
    model.save_pretrained(tmp_path)
    return model


def edit_tensors(folder, edit):
    tensors = {name: each.clone() for name, each in load_file(folder / WEIGHTS).items()}
    edit(tensors)
    save_file(tensors, folder / WEIGHTS)


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("name", "recipe", "dtype"),
    [("flux", recipe, torch.bfloat16) for recipe in RECIPES]
    + [
        ("sd3", {"to_q": "fp8_w8a8", "*": "nvfp4_w4a16"}, torch.float16),
        ("unet", "nvfp4_w4a16", None),
        ("wan", "nvfp4_w4a16", torch.bfloat16),
        ("wan", "fp8_w8a8", None),
    ],
)
def test_loading_gives_the_bytes_of_quantize_model_and_so_does_reloading(
    folders, name, recipe, dtype, tmp_path
):
    load = ARCHITECTURES[name].model_class.from_pretrained
    expected = lowprec.quantize_model(load(folders / name, torch_dtype=dtype), recipe, skip=["to_out"])
    config = LowprecConfig(recipe, skip=["to_out"])
    model = load(folders / name, torch_dtype=dtype, quantization_config=config)
    model.save_pretrained(tmp_path, max_shard_size="5KB")
    reloaded, info = load(tmp_path, torch_dtype=dtype, output_loading_info=True)
    assert not any(info.values())
    assert "lowprec" in repr(model.config) and "lowprec" in repr(reloaded.config)
    for each in (model, reloaded):
        assert_same_bytes(each, expected)
        assert output_of(each).equal(output_of(expected))


def test_the_method_reaches_the_quantizer(folders):
    model = Flux.from_pretrained(
        folders / "flux", quantization_config=LowprecConfig("nvfp4_w4a4", method="nearest")
    )
    assert_same_bytes(model, lowprec.quantize_model(tiny("flux"), "nvfp4_w4a4", method="nearest"))


@pytest.mark.parametrize("recipe", ["nvfp4_w4a4", "fp8_w8a8_tensor"])
def test_static_scales_are_saved_and_not_rounded_to_the_models_dtype(recipe, tmp_path):
    model = tiny("flux").bfloat16()
    lowprec.quantize_model(model, recipe, calibration=[inputs_of(model)])
    model.save_pretrained(tmp_path)
    assert_same_bytes(Flux.from_pretrained(tmp_path, torch_dtype=torch.bfloat16), model)


@pytest.mark.slow
def test_save_pretrained_works_in_a_program_that_imports_no_integration(folders, tmp_path):
    program = (
        "import sys, diffusers, lowprec\n"
        "model = diffusers.FluxTransformer2DModel.from_pretrained(sys.argv[1])\n"
        "lowprec.quantize_model(model, 'fp8_w8a8').save_pretrained(sys.argv[2])"
    )
    subprocess.run([sys.executable, "-c", program, folders / "flux", tmp_path], check=True)
    assert_same_bytes(Flux.from_pretrained(tmp_path), lowprec.quantize_model(tiny("flux"), "fp8_w8a8"))


@pytest.mark.slow
def test_save_pretrained_works_in_a_program_that_only_unpickles(tmp_path):
    model = lowprec.quantize_model(tiny("flux"), "fp8_w8a8")
    torch.save(model, tmp_path / "model.pt")
    program = "import sys, torch; torch.load(sys.argv[1], weights_only=False).save_pretrained(sys.argv[2])"
    subprocess.run([sys.executable, "-c", program, tmp_path / "model.pt", tmp_path / "saved"], check=True)
    assert_same_bytes(Flux.from_pretrained(tmp_path / "saved"), model)


@pytest.mark.parametrize("is_fused_first", [False, True])
def test_fused_projections_are_not_saved(saved, tmp_path, is_fused_first):
    model = tiny("flux") if is_fused_first else saved
    model.fuse_qkv_projections()
    lowprec.quantize_model(model, "nvfp4_w4a16")
    model.save_pretrained(tmp_path / "again")
    assert load_file(tmp_path / "again" / WEIGHTS).keys() == load_file(tmp_path / WEIGHTS).keys()


@pytest.mark.parametrize("dequantize", [lowprec.dequantize_model, Flux.dequantize])
def test_a_dequantized_model_is_saved_as_a_plain_one(saved, tmp_path, dequantize):
    dequantize(Flux.from_pretrained(tmp_path)).save_pretrained(tmp_path / "plain")
    assert "quantization_config" not in (tmp_path / "plain" / "config.json").read_text()
    expected = lowprec.dequantize_model(saved).state_dict()
    torch.testing.assert_close(
        Flux.from_pretrained(tmp_path / "plain").state_dict(), expected, rtol=0, atol=0
    )


def test_a_loaded_model_can_be_cast(saved, tmp_path):
    assert output_of(Flux.from_pretrained(tmp_path).to(torch.bfloat16)).equal(output_of(saved.bfloat16()))


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_device_map_may_put_blocks_on_disk(folders, saved, tmp_path, is_saved):
    device_map = {name: "disk" if "blocks" in name else "cpu" for name, _ in saved.named_children()}
    model = Flux.from_pretrained(
        tmp_path if is_saved else folders / "flux",
        quantization_config=None if is_saved else LowprecConfig("nvfp4_w4a16"),
        device_map=device_map,
        offload_folder=tmp_path / "offloaded",
    )
    assert output_of(model).equal(output_of(saved))
    assert all(part.is_meta for part in model.transformer_blocks.parameters())


def test_an_automatic_device_map_counts_the_quantized_size(folders):
    size = tiny("flux").get_memory_footprint()
    config = LowprecConfig("fp8_w8a16")
    model = Flux.from_pretrained(
        folders / "flux",
        quantization_config=config,
        device_map="sequential",
        max_memory={"cpu": size * 3 // 4},
    )
    assert not any(part.is_meta for part in model.parameters())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda model, path: model.enable_group_offload(
                "cpu", "cpu", "leaf_level", offload_to_disk_path=path
            ),
            "offloaded",
        ),
        (lambda model, path: pytest.importorskip("accelerate").cpu_offload(model, "cpu"), "offloaded"),
        (
            lambda model, path: model.add_adapter(
                pytest.importorskip("peft").LoraConfig(target_modules=["to_q"])
            ),
            "adapter",
        ),
    ],
)
def test_a_model_that_would_not_load_again_is_not_saved(saved, tmp_path, spoil, message):
    spoil(saved, str(tmp_path / "offloaded"))
    with pytest.raises(lowprec.LowprecError, match=message):
        saved.save_pretrained(tmp_path / "again")
    assert not (tmp_path / "again").exists()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(f"{TO_Q}.weight_scale"), "to_q.weight_scale"),
        (lambda tensors: tensors.pop(f"{TO_Q}.weight_packed"), "to_q.weight"),
        (lambda tensors: tensors.pop(f"{TO_Q}.bias"), "to_q.bias"),
        (lambda tensors: tensors[f"{TO_Q}.weight_global_scale"].fill_(torch.nan), "NaN"),
    ],
)
def test_a_damaged_checkpoint_is_refused(saved, tmp_path, edit, message):
    edit_tensors(tmp_path, edit)
    with pytest.raises(lowprec.LowprecError, match=message):
        Flux.from_pretrained(tmp_path)


def test_codes_that_no_config_describes_are_not_quantized_again(tmp_path):
    lowprec.quantize_model(tiny("flux"), "fp8_w8a16").save_pretrained(tmp_path)
    edit_config(tmp_path, lambda config: config.pop("quantization_config"))
    with pytest.raises(lowprec.LowprecError, match="weight_scale"):
        Flux.from_pretrained(tmp_path, quantization_config=LowprecConfig("nvfp4_w4a16"))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors[f"{TO_Q}.weight"].fill_(1e6), "to_q holds NaN or Inf"),
        (lambda tensors: tensors.pop(f"{TO_Q}.weight"), "lacks 1 of the parameters"),
        (lambda tensors: tensors.update({f"{TO_Q}.weight": torch.ones(32, 64)}), r"shape \(32, 64\)"),
    ],
)
def test_a_bad_float_weight_is_refused(tmp_path, edit, message):
    tiny("flux").save_pretrained(tmp_path)
    edit_tensors(tmp_path, edit)
    with pytest.raises(lowprec.LowprecError, match=message):
        Flux.from_pretrained(
            tmp_path, torch_dtype=torch.float16, quantization_config=LowprecConfig("fp8_w8a8")
        )


def test_another_tools_folder_loads_until_disable(saved, tmp_path):
    edit_config(
        tmp_path, lambda config: config["quantization_config"].update(quant_method="compressed-tensors")
    )
    enable()
    try:
        assert_same_bytes(Flux.from_pretrained(tmp_path), saved)
    finally:
        disable()
    with pytest.raises(ValueError, match="Unknown quantization type"):
        Flux.from_pretrained(tmp_path)


def test_enable_reads_modelopts_exported_folders(tmp_path):
    model = lowprec.quantize_model(tiny("flux"), "fp8_w8a8_tensor", calibration=[inputs_of(tiny("flux"))])
    model.save_pretrained(tmp_path)
    section = {"quant_method": "modelopt", "quant_algo": "FP8"}
    edit_config(tmp_path, lambda config: config.update(quantization_config=section))
    enable()
    try:
        assert_same_bytes(Flux.from_pretrained(tmp_path), model)
    finally:
        disable()


def quantized_components(pipeline):
    models = {name: each for name, each in pipeline.components.items() if isinstance(each, torch.nn.Module)}
    return {name for name, model in models.items() if quantized_layers(model)}


def test_one_config_quantizes_a_pipeline_which_saves_and_reloads(folders, tmp_path):
    load = diffusers.DiffusionPipeline.from_pretrained
    expected = load(folders / "pipeline")
    for name in QUANTIZED_COMPONENTS:
        lowprec.quantize_model(getattr(expected, name), "nvfp4_w4a16")
    pipeline = load(folders / "pipeline", quantization_config=LowprecConfig("nvfp4_w4a16"))
    pipeline.save_pretrained(tmp_path / "loaded")
    expected.save_pretrained(tmp_path / "converted")
    for each in (pipeline, load(tmp_path / "loaded"), load(tmp_path / "converted")):
        assert quantized_components(each) == QUANTIZED_COMPONENTS
        for name in QUANTIZED_COMPONENTS:
            assert_same_bytes(getattr(each, name), getattr(expected, name))
        assert image_of(each).equal(image_of(expected))


def test_a_pipelines_patterns_begin_with_a_component(folders):
    recipes = {"transformer.to_q": "fp8_w8a8", "vae": "fp8_w8a16", "*": "nvfp4_w4a16"}
    config = LowprecConfig(recipes, skip=["text_encoder", "transformer.proj_out"])
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folders / "pipeline", quantization_config=config)
    assert quantized_components(pipeline) == {"transformer", "text_encoder_2", "vae"}
    expected = lowprec.quantize_model(
        tiny("flux"), {"to_q": "fp8_w8a8", "*": "nvfp4_w4a16"}, skip=["proj_out"]
    )
    assert_same_bytes(pipeline.transformer, expected)
    with pytest.raises(lowprec.LowprecError, match=r"'proj_out' .* component"):
        diffusers.DiffusionPipeline.from_pretrained(
            folders / "pipeline", quantization_config=LowprecConfig("fp8_w8a8", skip=["proj_out"])
        )


@pytest.mark.parametrize(
    "options",
    [
        {"quant_mapping": dict.fromkeys(["transformer", "text_encoder"], LowprecConfig("fp8_w8a8"))},
        {
            "quant_backend": "lowprec",
            "quant_kwargs": {"recipe": "fp8_w8a8"},
            "components_to_quantize": ["transformer", "text_encoder"],
        },
    ],
)
def test_diffusers_own_pipeline_config_takes_lowprec(folders, options):
    config = diffusers.PipelineQuantizationConfig(**options)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folders / "pipeline", quantization_config=config)
    assert quantized_components(pipeline) == {"transformer", "text_encoder"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"recipe": "fp8"}, "Unknown recipe"), ({"recipe": "fp8_w8a8", "method": "gptq"}, "calibration")],
)
def test_a_bad_config_is_refused_before_anything_is_read(arguments, message):
    with pytest.raises(lowprec.LowprecError, match=message):
        LowprecConfig(**arguments)


def test_a_version_that_lowprec_cannot_serve_is_named(monkeypatch):
    monkeypatch.setattr(diffusers, "__version__", "0.30.3")
    monkeypatch.delitem(sys.modules, "lowprec.integrations.diffusers")
    with pytest.raises(lowprec.LowprecError, match=r"0\.30\.3"):
        __import__("lowprec.integrations.diffusers")
    with pytest.warns(lowprec.LowprecWarning, match=r"0\.30\.3.* not with save_pretrained"):
        assert quantized_layers(lowprec.quantize_model(tiny("flux"), "fp8_w8a16"))


def test_the_text_to_image_example_draws_with_a_quantized_pipeline(folders, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "text_to_image.py"))
    example["main"]("a red fox", str(folders / "pipeline"), steps=1, size=8, output=tmp_path / "fox.png")
    assert set(capsys.readouterr().out.splitlines()) >= QUANTIZED_COMPONENTS
    image = pytest.importorskip("PIL.Image").open(tmp_path / "fox.png")
    assert image.size == (8, 8)
    assert len(image.getcolors()) > 1
