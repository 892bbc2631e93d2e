"""vLLM without the plug-in, on what `lowprec.save` writes."""

import pytest
import torch

import lowprec
from tests.serving.engines import (
    ON_CPU,
    assert_same_tokens,
    calibration,
    engine,
    mixture,
    model_of,
    reference,
    toy,
)


def use_emulated_nvfp4(monkeypatch):
    """A CPU has no kernel, so vLLM's own emulation multiplies what its own loaders have read."""
    from vllm.model_executor.kernels import linear as kernels
    from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype
    from vllm.platforms import PlatformEnum

    class WeightsOnly(kernels.EmulationNvFp4LinearKernel):
        def apply_weights(self, layer, x, bias=None):
            parts = layer.weight.data, layer.weight_scale.data, layer.weight_global_scale
            return torch.nn.functional.linear(x, dequantize_to_dtype(*parts, x.dtype, swizzle=False), bias)

    monkeypatch.setattr(kernels, "MarlinNvFp4LinearKernel", WeightsOnly)
    monkeypatch.setitem(
        kernels._POSSIBLE_NVFP4_KERNELS, PlatformEnum.CPU, [kernels.EmulationNvFp4LinearKernel]
    )


@pytest.mark.parametrize("recipe", ["fp8_w8a8", "nvfp4_w4a16", "nvfp4_w4a4"])
def test_stock_vllm_gives_the_tokens_of_lowprec(recipe, tmp_path, monkeypatch):
    if ON_CPU:
        use_emulated_nvfp4(monkeypatch)
    elif recipe == "nvfp4_w4a4" and torch.cuda.get_device_capability() < (10, 0):
        pytest.skip("stock vLLM leaves the activations unquantized before Blackwell")
    lowprec.save(lowprec.quantize_model(toy(), recipe, calibration=calibration()), tmp_path)
    with engine(tmp_path, quantization=None) as llm:
        assert llm.llm_engine.vllm_config.model_config.quantization == "compressed-tensors"
        assert_same_tokens(llm, reference(tmp_path))


@pytest.mark.gpu
@pytest.mark.skipif(ON_CPU, reason="stock vLLM has no kernel for them on a CPU")
@pytest.mark.parametrize("recipe", ["fp8_w8a8", "nvfp4_w4a16"])
def test_stock_vllm_gives_the_tokens_of_saved_experts(recipe, tmp_path):
    lowprec.save(lowprec.quantize_model(mixture(), recipe), tmp_path)
    with engine(tmp_path, quantization=None) as llm:
        assert_same_tokens(llm, reference(tmp_path))


def loaded_stack(layer, stem):
    """The values in the parameters of one of vLLM's own methods, before it rearranges them."""
    parts = {
        name.removeprefix(stem): each.data for name, each in layer.named_parameters() if name.startswith(stem)
    }
    if "weight_packed" not in parts:
        return parts["weight"].float() * parts["weight_scale"]
    data, scale = parts["weight_packed"], parts["weight_scale"]
    by_matrix = parts["weight_global_scale"].view(len(data), -1, 1)
    by_row = by_matrix.repeat_interleave(data.shape[1] // by_matrix.shape[1], 1)
    return lowprec.QuantizedTensor.from_parts(data, scale, "nvfp4", global_scale=by_row).dequantize()


@pytest.mark.skipif(not ON_CPU, reason="a GPU's engine would run the unfinished layers")
@pytest.mark.parametrize(
    ("family", "recipe"), [("Qwen3Moe", "nvfp4_w4a16"), ("Mixtral", "fp8_w8a8"), ("GraniteMoe", "fp8_w8a8")]
)
def test_stock_vllm_loads_the_values_of_saved_experts(family, recipe, tmp_path, monkeypatch):
    """It has no kernel for them on a CPU, so the engine stops short of choosing one."""
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.quantization.online.requantization import (
        skip_checkpoint_backend_selection,
    )
    from vllm.model_executor.model_loader import base_loader

    monkeypatch.setattr(base_loader, "process_weights_after_loading", lambda *arguments: None)
    model = lowprec.quantize_model(mixture(family), recipe)
    lowprec.save(model, tmp_path)
    expected = [each for each in model.modules() if isinstance(each, lowprec.nn.Experts)]
    with skip_checkpoint_backend_selection(), engine(tmp_path, quantization=None) as llm:
        layers = [each for each in model_of(llm).modules() if isinstance(each, RoutedExperts)]
        for layer, experts in zip(layers, expected, strict=True):
            assert loaded_stack(layer, "w13_").equal(experts.gate_up.weight.dequantize())
            assert loaded_stack(layer, "w2_").equal(experts.down.weight.dequantize())
