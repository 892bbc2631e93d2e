"""Quantizing in `from_pretrained`, and `save_pretrained`."""

import copy
import pickle

import pytest
import torch

import lowprec
from lowprec.formats.recipes import RECIPES
from tests.helpers.stock_readers import read_as_stock_transformers
from tests.helpers.support import NAN
from tests.helpers.tiny_models import save_with_tokenizer, tiny_gpt2, tiny_llama

transformers = pytest.importorskip("transformers")

from lowprec.checkpoints import host  # noqa: E402
from lowprec.integrations.transformers import LowprecConfig, disable, enable  # noqa: E402
from tests.checkpoints import support  # noqa: E402
from tests.checkpoints.conftest import SAMPLES, edited_tensors  # noqa: E402
from tests.checkpoints.support import TOKENS, Q, assert_same_model, layers  # noqa: E402
from tests.checkpoints.tiny import tiny, tiny_mixture  # noqa: E402

AUTO = transformers.AutoModelForCausalLM


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """q, k and v lie in different files."""
    folder = tmp_path_factory.mktemp("shards")
    tiny_llama().bfloat16().save_pretrained(folder, max_shard_size="9KB")
    return folder


@pytest.fixture
def enabled():
    enable()
    yield
    disable()


def loaded(folder, *arguments, kind=AUTO, **options):
    return kind.from_pretrained(folder, quantization_config=LowprecConfig(*arguments, **options))


@pytest.mark.parametrize("recipe", [*RECIPES, {"down_proj": "fp8_w8a8", "*": "nvfp4_w4a16"}], ids=str)
def test_quantizing_while_loading_gives_the_bytes_of_quantize_model(shards, recipe):
    expected = lowprec.quantize_model(AUTO.from_pretrained(shards), recipe)
    assert_same_model(loaded(shards, recipe), expected)
    assert_same_model(lowprec.load(shards, recipe=recipe), expected)


@pytest.mark.parametrize(
    "architecture",
    [
        "GPT2LMHeadModel",
        "GPTJForCausalLM",
        "OPTForCausalLM",
        "T5ForConditionalGeneration",
        "MixtralForCausalLM",
    ],
)
def test_other_architectures_load_and_save_as_quantize_model_leaves_them(tmp_path, architecture):
    original = tiny(architecture).half()
    original.save_pretrained(tmp_path / "in")
    kind = type(original)
    options = {"skip": (), "method": "nearest"}
    expected = lowprec.quantize_model(kind.from_pretrained(tmp_path / "in"), "nvfp4_w4a16", **options)
    model = loaded(tmp_path / "in", "nvfp4_w4a16", kind=kind, **options)
    model.save_pretrained(tmp_path / "out")
    batch = {"input_ids": TOKENS} | ({"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {})
    for each in (model, kind.from_pretrained(tmp_path / "out")):
        assert_same_model(each, expected)
        assert each(**batch).logits.equal(expected(**batch).logits)


def test_a_state_dict_is_quantized_too(shards):
    original = AUTO.from_pretrained(shards)
    model = type(original).from_pretrained(
        None,
        config=original.config,
        state_dict=original.state_dict(),
        quantization_config=LowprecConfig("nvfp4_w4a16"),
    )
    assert_same_model(model, lowprec.quantize_model(original, "nvfp4_w4a16"))


def test_a_new_head_is_left_to_be_trained(shards):
    model = loaded(shards, "fp8_w8a16", kind=transformers.AutoModelForSequenceClassification)
    assert len(layers(model)) == 7 and model.score.weight.requires_grad
    assert model(TOKENS).logits.isfinite().all()


@pytest.mark.parametrize(
    ("tensor", "change", "cause"),
    [
        (f"{Q}.weight", None, "q_proj.weight is missing"),
        ("model.norm.weight", None, "norm.weight is missing"),
        (f"{Q}.weight", lambda x: x * NAN, "q_proj holds NaN"),
        (f"{Q}.weight", lambda x: x[:16], "q_proj.weight has shape"),
    ],
)
def test_a_bad_weight_is_named(tmp_path, tensor, change, cause):
    tiny_llama().save_pretrained(tmp_path)
    with edited_tensors(tmp_path) as tensors:
        old = tensors.pop(tensor)
        tensors |= {tensor: change(old)} if change else {}
    with pytest.raises(lowprec.LowprecError, match=cause):
        loaded(tmp_path, "nvfp4_w4a16")


def test_bad_arguments_are_refused(shards):
    for attempt, cause in [
        (lambda: LowprecConfig("nvfp5"), "nvfp5"),
        (lambda: LowprecConfig("nvfp4_w4a16", method="gptq"), "calibration"),
        (lambda: loaded(shards, "nvfp4_w4a16", skip="absent"), "matches no layer"),
        (lambda: loaded(SAMPLES / "modelopt-fp8-kv", "nvfp4_w4a16"), "float8_e4m3fn"),
        (lambda: lowprec.load(SAMPLES / "ct-nvfp4", recipe="fp8_w8a8"), "already quantized"),
        (lambda: lowprec.load(shards, "cpu", device_map="auto"), "device_map"),
    ]:
        with pytest.raises(lowprec.LowprecError, match=cause):
            attempt()


def test_a_version_that_we_cannot_serve_is_named(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    with pytest.raises(lowprec.LowprecError, match=r"5\.17.*4\.57\.1"):
        host.require_transformers()


def test_save_pretrained_after_quantize_model_keeps_static_scales(tmp_path):
    model = support.quantized("fp8_w8a8_tensor", calibration=[TOKENS], kv_cache="fp8")
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    assert_same_model(AUTO.from_pretrained(tmp_path), model)
    assert_same_model(lowprec.load(tmp_path), model)


def test_a_program_without_lowprec_reads_what_save_pretrained_wrote(tmp_path, monkeypatch):
    pytest.importorskip("compressed_tensors")
    read_as_stock_transformers(monkeypatch)
    model = support.quantized("fp8_w8a16")
    model.save_pretrained(tmp_path)
    theirs = AUTO.from_pretrained(tmp_path)
    assert not layers(theirs)
    torch.testing.assert_close(theirs(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize(("build", "recipe"), [(tiny_gpt2, "nvfp4_w4a16"), (tiny_llama, "nvfp4_w4a4")])
def test_what_others_would_misread_round_trips_and_they_refuse_it(tmp_path, monkeypatch, build, recipe):
    pytest.importorskip("compressed_tensors")
    model = support.quantized(recipe, build)
    model.save_pretrained(tmp_path)
    assert_same_model(AUTO.from_pretrained(tmp_path), model)
    assert_same_model(lowprec.load(tmp_path), model)
    read_as_stock_transformers(monkeypatch)
    with pytest.raises(ValueError, match=r"import lowprec\.integrations\.transformers"):
        AUTO.from_pretrained(tmp_path)


def test_a_dequantized_model_is_saved_as_a_plain_one(shards, tmp_path):
    model = loaded(shards, "nvfp4_w4a16").dequantize()
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert_same_model(AUTO.from_pretrained(tmp_path), model)


@support.every_sample
@pytest.mark.usefixtures("enabled")
def test_enable_keeps_other_tools_checkpoints_packed(name):
    assert_same_model(AUTO.from_pretrained(SAMPLES / name), lowprec.load(SAMPLES / name))


@pytest.mark.usefixtures("enabled")
@pytest.mark.parametrize("folder", sorted((SAMPLES / "experts").iterdir()), ids=lambda folder: folder.name)
def test_other_tools_experts_stay_packed_and_what_is_saved_needs_no_enable(folder, tmp_path):
    assert_same_model(model := AUTO.from_pretrained(folder), lowprec.load(folder))
    model.save_pretrained(tmp_path)
    disable()
    assert_same_model(AUTO.from_pretrained(tmp_path), model)


@pytest.mark.parametrize("name", ["Qwen3Moe", "GptOss", "Llama4"])
def test_experts_are_quantized_from_a_state_dict_too(name):
    original = tiny_mixture(name)
    options = {"config": original.config, "state_dict": original.state_dict()}
    model = type(original).from_pretrained(None, **options, quantization_config=LowprecConfig("fp8_w8a8"))
    assert_same_model(model, lowprec.quantize_model(original, "fp8_w8a8"))
    assert model.generate(TOKENS, max_new_tokens=2).equal(original.generate(TOKENS, max_new_tokens=2))


def test_disable_gives_them_back():
    pytest.importorskip("compressed_tensors")
    table = transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING
    before = dict(table)
    enable()
    enable()
    disable()
    assert table == before and not layers(AUTO.from_pretrained(SAMPLES / "ct-fp8-channel-dynamic"))


def test_a_pipeline_generates(tmp_path):
    folder = save_with_tokenizer(tiny_llama(), tmp_path)
    options = {"quantization_config": LowprecConfig("nvfp4_w4a16")}
    pipeline = transformers.pipeline("text-generation", folder, model_kwargs=options)
    text = pipeline("Hello", max_new_tokens=3, min_new_tokens=3)[0]["generated_text"]
    assert len(layers(pipeline.model)) == 7 and text.startswith("Hello") and text != "Hello"


@pytest.mark.parametrize("recipe", ["fp8_w8a16", "nvfp4_w4a16"])
def test_a_config_of_none_leaves_a_checkpoint_quantized(tmp_path, recipe):
    model = lowprec.quantize_model(tiny_llama(), recipe)
    save_with_tokenizer(model, tmp_path)
    options = {"quantization_config": None}
    assert_same_model(AUTO.from_pretrained(tmp_path, **options), model)
    pipeline = transformers.pipeline("text-generation", str(tmp_path), model_kwargs=options, device="cpu")
    assert_same_model(pipeline.model, model)


def test_compiled_generation_gives_the_same_tokens(shards):
    model = loaded(shards, "nvfp4_w4a16")
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "cache_implementation": "static"}
    expected = model.generate(TOKENS, **options)
    graphs = []
    config = transformers.CompileConfig(
        fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph, mode=None
    )
    config._compile_all_devices = True
    assert model.generate(TOKENS, compile_config=config, **options).equal(expected) and graphs


def test_a_quantized_head_is_not_resized_and_nothing_changes(shards):
    for model in (loaded(shards, "fp8_w8a16", skip=()), support.quantized(skip=())):
        with pytest.raises(lowprec.LowprecError, match="Resize it before you quantize"):
            model.resize_token_embeddings(300)
        assert model.resize_token_embeddings().num_embeddings == 256
    assert loaded(shards, "fp8_w8a16").resize_token_embeddings(300).num_embeddings == 300


def test_a_loaded_model_can_be_copied_pickled_and_cast(shards):
    model = loaded(shards, "nvfp4_w4a16", skip=())
    assert_same_model(copy.deepcopy(model), model)
    assert_same_model(pickle.loads(pickle.dumps(model)), model)
    assert model.float()(TOKENS).logits.dtype == torch.float32


def test_an_adapters_folder_loads_onto_its_quantized_base(shards, tmp_path):
    peft = pytest.importorskip("peft")
    model = loaded(shards, "nvfp4_w4a16")
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path)
    later = lowprec.load(shards, recipe="nvfp4_w4a16")
    later.load_adapter(str(tmp_path))
    for each in (loaded(tmp_path, "nvfp4_w4a16"), later):
        assert len(layers(each)) == 7 and each(TOKENS).logits.equal(model(TOKENS).logits)
