"""Offloading with a `device_map`, and the peak while a model is quantized as it loads."""

import weakref

import pytest
import torch

import lowprec

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")

from lowprec.checkpoints import files  # noqa: E402
from lowprec.checkpoints.pretrained import heap, layer_sources  # noqa: E402
from lowprec.integrations.transformers import LowprecConfig  # noqa: E402
from tests.checkpoints.support import TOKENS, layers, tied_qwen  # noqa: E402

AUTO = transformers.AutoModelForCausalLM
BLOCKS = 4


def save_llama(folder, width):
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": BLOCKS}
    config = transformers.LlamaConfig(vocab_size=256, num_attention_heads=2, attention_bias=True, **sizes)
    model = transformers.LlamaForCausalLM(config).bfloat16()
    for block in model.model.layers:
        torch.nn.init.normal_(block.self_attn.o_proj.bias, std=0.1)
    model.save_pretrained(folder)
    return sum(each.nbytes for each in model.model.layers[0].parameters())


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    save_llama(folder, 128)
    return folder


def device_map(device, blocks):
    rest = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), device)
    return rest | {f"model.layers.{index}": blocks for index in range(BLOCKS)}


@pytest.mark.parametrize("recipe", ["nvfp4_w4a16", "fp8_w8a8"])
@pytest.mark.parametrize(
    ("device", "blocks"),
    [("cpu", "disk"), *(pytest.param("cuda:0", each, marks=pytest.mark.gpu) for each in ("cpu", "disk"))],
)
def test_offloaded_layers_leave_nothing_behind_and_compute_the_same(
    original, tmp_path, recipe, device, blocks
):
    resident = lowprec.load(original, device, recipe=recipe)
    resident.save_pretrained(tmp_path / "saved")
    tokens = TOKENS.to(device)
    options = {"device_map": device_map(device, blocks), "offload_folder": tmp_path / "offload"}
    for load in (
        lambda: AUTO.from_pretrained(original, quantization_config=LowprecConfig(recipe), **options),
        lambda: AUTO.from_pretrained(tmp_path / "saved", offload_buffers=True, **options),
        lambda: lowprec.load(tmp_path / "saved", **options),
    ):
        model = load()
        # A 4-bit weight on the disk is not prepared, so a GPU's kernel adds in another order.
        is_other_kernel = (device, blocks, recipe) == ("cuda:0", "disk", "nvfp4_w4a16")
        with lowprec.override(lowprec_backend="scaled_mm=reference" if is_other_kernel else "auto"):
            for _ in range(2):
                assert model(tokens).logits.equal(resident(tokens).logits)
        torch.testing.assert_close(model(tokens).logits, resident(tokens).logits, rtol=0.02, atol=0.02)
        assert {layer.qweight.device.type for layer in layers(model).values()} == {"meta"}
    with pytest.raises(lowprec.LowprecError, match="without offloading"):
        model.save_pretrained(tmp_path / "again")


@pytest.mark.parametrize("is_saved", [False, True])
def test_an_automatic_map_counts_the_quantized_size(original, tmp_path, is_saved):
    resident = lowprec.load(original, recipe="nvfp4_w4a16")
    resident.save_pretrained(tmp_path / "saved")
    size = sum(each.nbytes for each in resident.parameters())
    source = tmp_path / "saved" if is_saved else original
    options = {} if is_saved else {"quantization_config": LowprecConfig("nvfp4_w4a16")}
    for memory, expected in ((3 * size // 2, {"cpu"}), (2 * size // 3, {"cpu", "meta"})):
        model = AUTO.from_pretrained(
            source,
            device_map="auto",
            max_memory={"cpu": memory},
            offload_folder=tmp_path / "offload",
            **options,
        )
        assert {layer.qweight.device.type for layer in layers(model).values()} == expected
        assert model(TOKENS).logits.equal(resident(TOKENS).logits)


def test_a_group_of_weights_is_freed_before_the_next_is_quantized(original, monkeypatch):
    earlier = []
    real = layer_sources.quantize_group

    def quantize_group(weights, *arguments):
        assert not any(each() is not None for each in earlier)
        earlier.extend(map(weakref.ref, weights.values()))
        return real(weights, *arguments)

    monkeypatch.setattr(layer_sources, "quantize_group", quantize_group)
    AUTO.from_pretrained(original, quantization_config=LowprecConfig("nvfp4_w4a16"))
    assert len(earlier) == 7 * BLOCKS


def test_freed_memory_is_handed_back_after_each_large_weight(original, monkeypatch):
    trims = []
    monkeypatch.setattr(heap, "_malloc_trim", trims.append)
    monkeypatch.setattr(heap, "_FEWEST_BYTES", 3 * 128 * 128 * 2)
    lowprec.load(original, "cpu", recipe="fp8_w8a8")
    assert len(trims) == 3 * BLOCKS


def test_a_table_that_is_copied_in_pieces_has_its_bytes(original, monkeypatch):
    monkeypatch.setattr(files, "_FEWEST_BYTES_PER_PIECE", 5000)
    table = lowprec.load(original, "cpu", recipe="fp8_w8a8").get_input_embeddings().weight
    assert table.equal(AUTO.from_pretrained(original).get_input_embeddings().weight)


@pytest.mark.gpu
def test_the_peak_is_the_quantized_model_and_one_block(tmp_path):
    block = save_llama(tmp_path, 1024)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    model = AUTO.from_pretrained(
        tmp_path, quantization_config=LowprecConfig("nvfp4_w4a16"), device_map="cuda"
    )
    size = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
    assert size <= torch.cuda.max_memory_allocated() - before <= size + block


def test_a_tied_head_may_lie_on_the_disk(tmp_path):
    tied_qwen().save_pretrained(tmp_path / "in")
    resident = lowprec.load(tmp_path / "in", recipe="fp8_w8a16")
    places = dict.fromkeys(("model.layers", "model.norm", "model.rotary_emb"), "cpu")
    places |= dict.fromkeys(("model.embed_tokens", "lm_head"), "disk")
    options = {"device_map": places, "offload_folder": tmp_path / "offload"}
    for load in (
        lambda: AUTO.from_pretrained(
            tmp_path / "in", quantization_config=LowprecConfig("fp8_w8a16"), **options
        ),
        lambda: lowprec.load(tmp_path / "in", recipe="fp8_w8a16", **options),
    ):
        assert load()(TOKENS).logits.equal(resident(TOKENS).logits)
