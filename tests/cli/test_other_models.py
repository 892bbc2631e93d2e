"""`compare` and `quantize` on encoders, classifiers, encoder-decoders, vision and speech; `--bits`."""

import json

import pytest
import torch

import lowprec
from lowprec.evaluation import inputs, texts
from tests.helpers.tiny_models import save_with_tokenizer

transformers = pytest.importorskip("transformers")
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
LINES = ["The tide rose.", "It fell again, à l'aube.", "A boat left.", "Nobody came home that night."]


def bert(kind, folder):
    save_with_tokenizer(kind(transformers.BertConfig(vocab_size=256, num_labels=3, **SIZES)), folder)
    transformers.AutoTokenizer.from_pretrained(folder, pad_token="!").save_pretrained(folder)
    return str(folder)


@pytest.fixture
def lines(tmp_path):
    (tmp_path / "lines.txt").write_text("\n".join(LINES), encoding="utf-8")
    return str(tmp_path / "lines.txt")


@pytest.fixture
def vit(tmp_path):
    pytest.importorskip("PIL")
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=5, **SIZES)
    transformers.ViTForImageClassification(config).to(torch.bfloat16).save_pretrained(tmp_path / "vit")
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    (tmp_path / "vit/preprocessor_config.json").write_text(json.dumps(settings))
    return str(tmp_path / "vit")


def quantize_and_compare(run, model, path, out):
    run("quantize", model, str(out), "--bits", "6.5", "--method", "refine", "--calibration", path)
    arguments = ("--recipe", "fp8_w8a16", "--checkpoint", str(out), "--inputs", path, "--json")
    found = json.loads(run("compare", model, *arguments))
    original, fp8, mixed = found["results"]
    assert original["weight_bytes"] > fp8["weight_bytes"] > mixed["weight_bytes"]
    assert 0 < fp8["error"] < 0.2 and 0 < mixed["error"] < 0.5
    return found


def test_an_encoder_is_judged_by_its_neighbours(run, lines, tmp_path):
    model = bert(transformers.BertModel, tmp_path / "bert")
    found = quantize_and_compare(run, model, lines, tmp_path / "out")
    assert (found["inputs"], found["results"][1]["kl"], found["results"][1]["agreement"]) == (4, None, 1)
    printed = run("compare", model, "--recipe", "nvfp4_w4a16")
    assert "same nearest neighbour" in printed and "worst 5 of 7 layers" in printed


def test_a_classifier_gets_the_kl_of_the_api(run, lines, tmp_path):
    folder = bert(transformers.BertForSequenceClassification, tmp_path / "bert")
    (_, row) = json.loads(run("compare", folder, "--recipe", "nvfp4_w4a16", "--text", lines, "--json"))[
        "results"
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model, other = (transformers.BertForSequenceClassification.from_pretrained(folder) for _ in range(2))
    batches = [tokenizer(line, return_tensors="pt") for line in LINES]
    report = lowprec.compare(model, lowprec.quantize_model(other, "nvfp4_w4a16"), batches)
    assert (row["kl"], row["agreement"]) == (pytest.approx(report.kl, 0.02), report.agreement)


def test_an_encoder_decoder_is_scored_on_the_originals_own_answers(run, lines, tmp_path):
    config = transformers.T5Config(
        vocab_size=256, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model = save_with_tokenizer(transformers.T5ForConditionalGeneration(config), tmp_path / "t5")
    found = quantize_and_compare(run, model, lines, tmp_path / "out")
    assert found["results"][1]["kl"] > 0
    assert any("EncDecAttention" in name for name in found["layer_errors"]["fp8_w8a16"])


def test_a_vision_model_reads_a_folder_of_images_of_any_kind(run, fail, vit, tmp_path):
    from PIL import Image

    if getattr(transformers.AutoImageProcessor, "is_dummy", False):
        pytest.skip("this transformers needs torchvision for images")

    (tmp_path / "images/cats").mkdir(parents=True)
    for name, mode in (("cats/a.JPG", "CMYK"), ("b.png", "RGBA"), ("c.png", "L")):
        Image.effect_noise((30, 20), 60).convert(mode).save(tmp_path / "images" / name)
    for name in ("._b.png", "labels.csv"):
        (tmp_path / "images" / name).write_text("not an image")
    found = quantize_and_compare(run, vit, str(tmp_path / "images"), tmp_path / "out")
    assert found["inputs"] == 3 and found["results"][1]["kl"] > 0
    (tmp_path / "images/d.png").write_text("not an image")
    assert "d.png as an image" in fail("compare", vit, "--inputs", str(tmp_path / "images"))


def test_what_a_vision_model_cannot_do_is_one_line(fail, vit, tmp_path):
    out = str(tmp_path / "out")
    assert "needs --inputs" in fail("compare", vit)
    assert "no file that ends in .jpg" in fail("compare", vit, "--inputs", vit)
    assert "causal language model" in fail("compare", vit, "--kv", "fp8")
    assert "cannot generate" in fail("quantize", vit, out, "--bits", "6")
    assert "cannot generate" in fail("quantize", vit, out, "--recipe", "nvfp4_w4a4", "--calibration", "self")


def test_a_recording_is_mixed_down_and_resampled(run, fail, tmp_path):
    soundfile, _ = pytest.importorskip("soundfile"), pytest.importorskip("soxr")
    convolutions = {"conv_dim": (16, 16), "conv_stride": (8, 8), "conv_kernel": (8, 8)}
    config = transformers.Wav2Vec2Config(**SIZES, **convolutions, num_conv_pos_embeddings=4)
    model, extractor = transformers.Wav2Vec2ForCTC(config), transformers.Wav2Vec2FeatureExtractor()
    for part in (model, extractor):
        part.save_pretrained(tmp_path / "model")

    def tone(rate):
        return (torch.arange(rate // 4) * 2 * torch.pi * 440 / rate).sin() / 2

    soundfile.write(tmp_path / "a.wav", tone(16000).numpy(), 16000)
    soundfile.write(tmp_path / "b.flac", torch.stack([0 * tone(44100), tone(44100)], 1).numpy(), 44100)
    files = inputs.examples(inputs.AUDIO, tmp_path, 9, "--inputs")
    plain, other = (each["input_values"] for each in inputs.batches(inputs.AUDIO, files, extractor, model))
    torch.testing.assert_close(other[:, 50:-50], plain[:, 50:-50], atol=0.01, rtol=0)
    arguments = ("compare", str(tmp_path / "model"), "--recipe", "fp8_w8a8", "--inputs", str(tmp_path))
    assert "same top class" in run(*arguments)
    (tmp_path / "c.wav").write_text("not a recording")
    assert "c.wav as a recording" in fail(*arguments)


@pytest.mark.parametrize("newline", ["\n", "\r\n", " \n\n"])
def test_lines_read_the_same_however_they_were_saved(tmp_path, newline):
    (tmp_path / "lines").write_bytes(newline.join([*LINES, LINES[0], ""]).encode("utf-8-sig"))
    assert inputs.examples(inputs.TEXT, tmp_path / "lines", 9, "--inputs") == LINES
    assert inputs.examples(inputs.TEXT, tmp_path / "lines", 2, "--inputs") == LINES[::2]


def test_a_folder_of_texts_gives_an_example_for_each_file_or_one_long_text(tmp_path):
    for index, line in enumerate(LINES):
        (tmp_path / f"{index}.txt").write_text(line, encoding="utf-8")
    assert inputs.examples(inputs.TEXT, tmp_path, 9, "--inputs") == LINES
    assert texts.read_text(tmp_path, 100) == "\n\n".join(LINES)


def test_bits_and_self_need_no_data(run, folder, tmp_path):
    recipes = ("--recipe", "nvfp4_w4a4", "--recipe", "fp8_w8a8")
    options = ("--bits", "5.5", "--calibration", "self", "--max-tokens", "32", "--embeddings", "fp8_token")
    assert "fp8_w8a8 for" in run("quantize", folder, str(tmp_path), *recipes, *options)
    printed = run("inspect", str(tmp_path))
    assert "nvfp4 weights, static nvfp4 input" in printed and "fp8_token input" in printed
    assert isinstance(lowprec.load(tmp_path).get_input_embeddings(), lowprec.nn.Embedding)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ((), "Give one --recipe"),
        (("--recipe", "fp8_w8a8", "--recipe", "nvfp4_w4a16"), "Give one --recipe"),
        (("--bits", "0"), "positive number"),
        (("--bits", "4"), "smallest budget that can be met is 4.506"),
        (("--recipe", "fp8_w8a8", "--method", "refine"), "'self'"),
        (("--recipe", "fp8_w8a8", "--calibration", "./self"), "no such file"),
        (("--recipe", "fp8_w8a8", "--embeddings", "fp8_block"), "scales for each row"),
    ],
)
def test_bad_options_of_quantize_are_one_line(fail, folder, tmp_path, options, cause):
    assert cause in fail("quantize", folder, str(tmp_path / "out"), *options)
