"""Replacing a model's linear layers with quantized ones: `quantize_model`."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import torch

from lowprec.errors import ArgumentError, suggest
from lowprec.formats import Format
from lowprec.log import log
from lowprec.nn import other_tools
from lowprec.nn.kv_scales import attention_layers
from lowprec.nn.selection import DEFAULT_SKIP, LayerSelection, check_model
from lowprec.ops.quantize_requests import METHODS
from lowprec.ptq.blockwise import BlockByBlock
from lowprec.ptq.calibration import batches_of, evaluating
from lowprec.ptq.conversion import Conversion
from lowprec.ptq.embeddings import EmbeddingsConversion
from lowprec.ptq.own_text import SELF, check_can_write, is_self, own_text, with_own_text

ModelT = TypeVar("ModelT", bound=torch.nn.Module)
KV_CACHES = ("fp8",)
_CALIBRATED_METHODS = ("gptq", "refine")
_METHODS = (*METHODS, *_CALIBRATED_METHODS)


def check_method(method: str, is_calibrated: bool) -> None:
    if method not in _METHODS:
        raise ArgumentError(f"Unknown method {method!r}: {suggest(method, _METHODS)}")
    if method in _CALIBRATED_METHODS and not is_calibrated:
        raise ArgumentError(
            f"method {method!r} needs calibration data: a few thousand tokens, or {SELF!r} for a "
            "language model."
        )


def check_kv_cache(kv_cache: str | None, is_calibrated: bool) -> None:
    if kv_cache is not None and kv_cache not in KV_CACHES:
        raise ArgumentError(f"Unknown KV cache {kv_cache!r}: {suggest(kv_cache, KV_CACHES)}")
    if kv_cache is not None and not is_calibrated:
        raise ArgumentError("Static KV scales need calibration data; lowprec.fp8_cache works without them.")


def quantize_model(
    model: ModelT,
    recipe: str | Mapping[str, str],
    skip: Iterable[str] = DEFAULT_SKIP,
    method: str = "search",
    calibration: Iterable[Any] | str | None = None,
    kv_cache: str | None = None,
    embeddings: Format | str | None = None,
) -> ModelT:
    """Replace the linear layers and the experts of `model` with quantized ones, in place, and return it.

    `skip` holds names, globs or `re:` patterns of layers to leave. `recipe` is one for all the others, or a
    mapping from such patterns to recipes, of which a layer gets the first that matches. Each layer that is
    left as it was is logged with the reason. Layers are replaced one by one, so that memory is freed on
    the way; after a failure each is whole, quantized or not, and another call finishes the work.

    `calibration` holds batches to call the model with, or is "self" for a language model to write its own.
    It gives static input scales, and with `kv_cache="fp8"` static KV scales. The methods "gptq" and "refine"
    need it, and "refine" adds a language model's own text to the batches. `embeddings` is a format for the
    tokens' table, and for a head that is tied to it.
    """
    check_model(model)
    check_method(method, calibration is not None)
    check_kv_cache(kv_cache, calibration is not None)
    if is_self(calibration):
        check_can_write(model)
    other_tools.check_not_offloaded(model)
    other_tools.check_not_quantized_elsewhere(model)
    selection = LayerSelection(model, recipe, skip, with_experts=True)
    has_work = bool(selection.recipes or selection.experts)
    attention = attention_layers(model) if kv_cache else {}
    if kv_cache and not attention:
        raise ArgumentError(f"kv_cache needs a transformers decoder, not a {type(model).__name__}.")
    conversion = Conversion(model, selection, method)
    tables = None if embeddings is None else EmbeddingsConversion(model, selection, embeddings, method)
    description = (
        f"Quantizing to {recipe if isinstance(recipe, str) else ', '.join(sorted({*recipe.values()}))}"
    )
    with ExitStack() as stack:
        stack.callback(other_tools.announce_new_layers, model)
        stack.enter_context(torch.no_grad() if calibration is None else evaluating(model))
        if calibration is not None and (has_work or attention):
            batches = batches_of(own_text(model) if is_self(calibration) else calibration, model)
            conversion.calibrate(batches, attention)
        if method in _CALIBRATED_METHODS and has_work:
            batches = with_own_text(model, batches) if method == "refine" else batches
            BlockByBlock(conversion, batches).replace_all(description)
        else:
            conversion.replace_each(description)
        if tables:
            tables.replace_all()
    for backend in conversion.unsearched_on:
        log.warning("quantize_model used the registered backend %s, which does not search.", backend)
    selection.report(model, "quantize_model")
    return model
