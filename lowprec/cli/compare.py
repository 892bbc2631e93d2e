"""`lowprec compare`."""

import codecs
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.table import Table

import lowprec
from lowprec.cli import evaluation, output
from lowprec.errors import ArgumentError, UnsupportedError, suggest
from lowprec.recipes import parse_recipe

_DEFAULT_RECIPES = ("fp8_w8a8", "nvfp4_w4a16", "nvfp4_w4a4")
_ORIGINAL = "original"
_CACHES = ("fp8",)
_MIB = 2**20
_MARKED_ENCODINGS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}


def read_text(path: Path | None) -> str:
    """The text, the same however it was saved: with a byte-order mark, CRLF, or blank lines around it."""
    try:
        raw = (path or resources.files(__package__) / "sample.txt").read_bytes()
        text = raw.decode(
            next((name for name, marks in _MARKED_ENCODINGS.items() if raw.startswith(marks)), "utf-8-sig")
        )
    except OSError as error:
        raise ArgumentError(f"Cannot read --text {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise ArgumentError(f"--text {path} is not UTF-8 at byte {error.start}; save it as UTF-8.") from None
    if "\0" in text:
        raise ArgumentError(f"--text {path} holds NUL bytes; save it as UTF-8 text.")
    text = text.replace("\r\n", "\n").replace("\r", "\n").strip()
    if not text:
        raise ArgumentError(f"--text {path} is empty.")
    return text


def _load(kind: str, name: str, **options: Any) -> Any:
    try:
        import transformers
    except ImportError:
        raise UnsupportedError("compare needs transformers; install lowprec's models extra.") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if Path(name).is_file() or (name.startswith((".", "/", "~")) and not Path(name).is_dir()):
        raise ArgumentError(f"Cannot load {name}: it is not a folder.")
    try:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False, **options)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        # transformers, its hub client and safetensors each raise classes of their own.
        cause = str(error).strip().partition("\n")[0]
        raise ArgumentError(f"Cannot load {name} as a causal language model: {cause}") from error


def _load_model(name: str, device: str) -> Any:
    model, loading = _load("AutoModelForCausalLM", name, dtype="auto", output_loading_info=True)
    if missing := sorted(loading["missing_keys"]):
        raise ArgumentError(
            f"{name} lacks {len(missing)} weights of a causal language model, such as {missing[0]}."
        )
    return model.to(device).eval()


def _windows(text: str, tokenizer: Any, config: Any, max_tokens: int, device: str) -> list[torch.Tensor]:
    tokens = torch.tensor(tokenizer(text)["input_ids"], dtype=torch.int64, device=device)
    if len(tokens) < 2:
        raise ArgumentError(
            f"The text has {len(tokens)} tokens, and scoring needs 2; check --text and the tokenizer."
        )
    if len(tokens) > max_tokens:
        print(f"Scoring the first {max_tokens} of {len(tokens)} tokens; see --max-tokens.", file=sys.stderr)
    if tokens.max() >= (vocabulary := config.get_text_config().vocab_size):
        raise ArgumentError(f"The tokenizer gives token {int(tokens.max())}, but the model has {vocabulary}.")
    size = evaluation.context_length(config)
    return [window for window in tokens[:max_tokens].split(size) if len(window) > 1]


def _print_table(results: list[evaluation.Result], title: str) -> None:
    headers = ("recipe", "weights MiB", "perplexity", "KL", "prefill tok/s", "decode tok/s", "backends")
    table = Table(*headers, title=title, box=box.SIMPLE_HEAD)
    table.columns[0].no_wrap = True
    for r in results:
        backends = ", ".join(sorted({name for names in r.backends.values() for name in names}))
        speeds = f"{r.prefill_tokens_per_second:.0f}", f"{r.decode_tokens_per_second:.1f}"
        table.add_row(
            r.label, f"{r.weight_bytes / _MIB:.1f}", f"{r.perplexity:.2f}", f"{r.kl:.4f}", *speeds, backends
        )
    console = output.console()
    console.print(table)
    for r in results:
        console.print(f"{r.label}: {r.sample!r}")


def compare(
    model: Annotated[str, typer.Argument(help="A Hugging Face causal language model: its name or folder.")],
    recipe: Annotated[list[str] | None, typer.Option(help="A recipe to try; repeatable.")] = None,
    kv: Annotated[str | None, typer.Option(help="Also run each with this KV cache: fp8.")] = None,
    text: Annotated[Path | None, typer.Option(help="The text to score. Default: a built-in essay.")] = None,
    max_tokens: Annotated[int, typer.Option(min=2, help="Score no more tokens than this.")] = 4096,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Run a model unquantized and in each recipe, and show what each saves and costs."""
    recipes = list(dict.fromkeys(recipe or _DEFAULT_RECIPES))
    for name in recipes:
        parse_recipe(name)
    if kv not in (None, *_CACHES):
        raise ArgumentError(f"Unknown --kv {kv!r}: {suggest(kv, _CACHES)}")
    caches = (None, kv) if kv else (None,)
    lowprec.settings()  # a bad flag should not wait for a download
    content, device = read_text(text), "cuda" if torch.cuda.is_available() else "cpu"

    with torch.no_grad(), redirect_stdout(sys.stderr):
        config = _load("AutoConfig", model)
        if getattr(config, "quantization_config", None):
            raise ArgumentError(f"{model} is already quantized; compare needs the original model.")
        if any(name.endswith("ForMaskedLM") for name in config.architectures or ()):
            raise ArgumentError(f"{model} is a masked language model; compare needs a causal one.")
        tokenizer = _load("AutoTokenizer", model)
        windows = _windows(content, tokenizer, config, max_tokens, device)
        network = _load_model(model, device)
        original = evaluation.original_logits(network, windows)
        results = [
            evaluation.measure(_ORIGINAL, network, tokenizer, windows, original, each) for each in caches
        ]
        for name in recipes:
            # Loading again, not copying, keeps one model in memory.
            del network
            network = lowprec.quantize_model(_load_model(model, device), name)
            if not any(isinstance(module, lowprec.nn.Linear) for module in network.modules()):
                raise ArgumentError(f"{model} has no layer that {name} can quantize.")
            results += [
                evaluation.measure(name, network, tokenizer, windows, original, each) for each in caches
            ]

    tokens = sum(len(window) for window in windows)
    if json:
        rows = [asdict(result) for result in results]
        output.print_json({"model": model, "device": device, "tokens": tokens, "results": rows})
    else:
        _print_table(results, f"{model} on {device}, {tokens} tokens")
