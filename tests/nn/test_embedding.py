"""`lowprec.nn.Embedding`: its rows, its tied head, and its checkpoints."""

import copy
import json
import pickle

import pytest
import torch
from torch import nn

import lowprec
from lowprec.nn import Embedding, Linear
from tests.helpers.support import DEVICE

transformers = pytest.importorskip("transformers")
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
TOKENS = torch.arange(3, 19).view(2, 8)


def llama(is_tied=True):
    config = transformers.LlamaConfig(vocab_size=256, tie_word_embeddings=is_tied, **SIZES)
    return transformers.LlamaForCausalLM(config).eval()


def masked_bert():
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=1024, **SIZES)).eval()
    nn.init.normal_(model.cls.predictions.bias)
    return model


def t5():
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=256, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
    ).eval()


@torch.no_grad()
def logits(model):
    return model(TOKENS, **{"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}).logits


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.table = nn.Linear(64, 48), nn.Embedding(48, 64, padding_idx=0)
        self.head.weight = self.table.weight

    def forward(self, ids):
        return self.head(self.table(ids))


@pytest.mark.parametrize("format", ["fp8_token", "fp8_group", "nvfp4", "mxfp4", "mxfp8"])
@pytest.mark.parametrize("shape", [(), (0,), (2, 5)])
def test_a_lookup_gives_the_rows_of_the_dequantized_table(format, shape):
    plain = nn.Embedding(48, 64, device=DEVICE, dtype=torch.bfloat16)
    ids = torch.randint(48, shape, device=DEVICE)
    expected = lowprec.quantize(plain.weight, format).dequantize(torch.bfloat16)[ids]
    assert Embedding.from_embedding(plain, format)(ids).equal(expected)


def test_a_table_takes_any_layout_and_a_global_scale_for_each_row():
    weight = lowprec.concat(
        [lowprec.quantize(size * torch.randn(16, 64, device=DEVICE), "nvfp4") for size in (1, 9)]
    )
    ids = torch.tensor([31, 0], device=DEVICE)
    assert Embedding(weight.with_layout("128x4"))(ids).equal(weight.dequantize()[ids])


def test_a_table_compiles_follows_a_cast_and_is_pickled():
    table, ids = Embedding.from_embedding(nn.Embedding(48, 64), "nvfp4").to(DEVICE).half(), TOKENS.to(DEVICE)
    assert table(ids).dtype == torch.float16
    assert torch.compile(table, fullgraph=True, dynamic=True, backend="aot_eager")(ids).equal(table(ids))
    assert pickle.loads(pickle.dumps(table))(ids).equal(table(ids))


def test_bad_indices_and_tables_are_refused():
    table = Embedding.from_embedding(nn.Embedding(4, 32), "fp8_token")
    for index in (-1, 4):
        with pytest.raises(IndexError):
            table(torch.tensor([index]))
    with pytest.raises(ValueError, match="indices"):
        table(torch.ones(2))
    with pytest.raises(ValueError, match="max_norm"):
        Embedding.from_embedding(nn.Embedding(4, 32, max_norm=1), "fp8_token")
    for model, format, cause in (
        (llama(), "fp8_tensor", "each row"),
        (nn.Sequential(nn.Linear(32, 32)), "nvfp4", "no torch.nn.Emb"),
    ):
        with pytest.raises(ValueError, match=cause):
            lowprec.quantize_model(model, "fp8_w8a16", embeddings=format)
        assert not any(isinstance(each, Linear) for each in model.modules())


def test_summary_points_to_the_table_and_a_tied_head_shares_its_bytes():
    model = lowprec.quantize_model(llama(), "nvfp4_w4a16")
    assert "largest thing left is the embedding model.embed_tokens" in str(lowprec.summary(model))
    summary = lowprec.summary(lowprec.quantize_model(model, "nvfp4_w4a16", embeddings="fp8_token"))
    assert (summary.formats["fp8_token"], summary.largest_table, summary.unquantized) == (256 * 68, None, {})
    model.tie_weights()
    twin = copy.deepcopy(model)
    assert twin.lm_head.qweight is twin.model.embed_tokens.qweight
    with pytest.raises(RuntimeError, match="resized"):
        model.resize_token_embeddings(300)
    lowprec.dequantize_model(model)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(logits(model), logits(twin))


def test_a_table_that_cannot_be_replaced_stays_with_its_head_and_a_reason():
    skipped = lowprec.quantize_model(llama(), "fp8_w8a16", skip=["embed_tokens"], embeddings="nvfp4")
    hooked = llama()
    hooked.lm_head.register_forward_hook(lambda *unused: None)
    lowprec.quantize_model(hooked, "fp8_w8a16", embeddings="nvfp4")
    for model, cause in ((skipped, "skip names it"), (hooked, "lm_head is tied to it, and it has hooks")):
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert cause in lowprec.summary(model).unquantized["model.embed_tokens"]


@pytest.mark.parametrize("format", ["fp8_token", "nvfp4"])
@pytest.mark.parametrize("build", [llama, lambda: llama(is_tied=False), masked_bert, t5])
def test_a_table_is_stored_once_and_loads_as_it_was(build, format, tmp_path):
    original = build()
    model = lowprec.quantize_model(copy.deepcopy(original), "nvfp4_w4a16", embeddings=format)
    report = lowprec.compare(
        original.base_model.get_input_embeddings(), model.get_input_embeddings(), [TOKENS]
    )
    assert 0 < report.error < 0.12
    lowprec.save(model, tmp_path / "first")
    lowprec.save(lowprec.load(tmp_path / "first"), tmp_path / "second")
    loaded = lowprec.load(tmp_path / "second", "cpu")
    assert logits(loaded).equal(logits(model))
    assert lowprec.summary(loaded).formats == lowprec.summary(model).formats
    content = (tmp_path / "second/model.safetensors").read_bytes()
    assert len(content) - int.from_bytes(content[:8], "little") < lowprec.summary(model).nbytes + 1024


def test_transformers_alone_refuses_a_table_and_reads_it_with_the_plug_in(tmp_path, caplog):
    numbers = pytest.importorskip("compressed_tensors.quantization").QuantizationConfig
    from lowprec.integrations import transformers as plug_in

    model = lowprec.quantize_model(llama(), "fp8_w8a16", embeddings="fp8_token")
    model.save_pretrained(tmp_path)
    assert "Only lowprec will read" in caplog.text
    with pytest.raises(ValueError, match="import lowprec"):
        numbers.model_validate(json.loads((tmp_path / "config.json").read_text())["quantization_config"])
    plug_in.enable()
    try:
        assert logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)).equal(logits(model))
    finally:
        plug_in.disable()


def test_a_tie_that_the_config_lacks_is_not_saved(tmp_path):
    model = llama(is_tied=False)
    model.lm_head.weight = model.model.embed_tokens.weight
    with pytest.raises(ValueError, match="config does not tie them"):
        lowprec.save(lowprec.quantize_model(model, "fp8_w8a16", embeddings="nvfp4"), tmp_path / "out")


def test_a_module_of_ones_own_is_filled_on_the_meta_device(tmp_path):
    model = lowprec.quantize_model(HeadFirst().to(DEVICE), "fp8_w8a16", embeddings="nvfp4")
    lowprec.save(model, tmp_path)
    with torch.device("meta"):
        empty = HeadFirst()
    loaded = lowprec.load_into(empty, tmp_path, DEVICE)
    assert loaded.head.qweight is loaded.table.qweight and loaded.table.padding_idx == 0
    assert loaded(TOKENS.to(DEVICE)).equal(model(TOKENS.to(DEVICE)))
