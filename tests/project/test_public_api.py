"""The public API is released.

After adding to it: python -m tests.project.test_public_api > tests/public_api.txt
"""

import enum
import inspect
from pathlib import Path

import typer

import lowprec
from lowprec import interfaces
from lowprec.cli import app
from lowprec.dispatch import Explanation
from lowprec.envconfig.settings import Settings
from lowprec.formats.layouts import PUBLIC_LAYOUTS
from lowprec.formats.recipes import RECIPES
from lowprec.platform import Target

# The records that users are handed, and the fields that the docs promise. They have others, which are ours.
RECORDS = {
    lowprec.QuantizedTensor: "data scale global_scale format layout group_size shape dtype device nbytes",
    Explanation: "backend rejected tuning",
    interfaces.QuantizeProblem: "device target format dtype result k static",
    interfaces.MMProblem: "device target format a w n k bias_dtype out_dtype batched per_row_global_scale",
    interfaces.AttentionProblem: (
        "device target format dtype cache_dtype heads kv_heads head_size page_size causal window is_decode"
    ),
    interfaces.GroupedProblem: "device target format a w experts n k bias_dtype out_dtype",
    interfaces.MoEProblem: "device target format dtype gate_up down top_k activation weights_on_input",
    interfaces.Routing: "ids weights",
    interfaces.Projection: "w bias input_scale",
    interfaces.Operand: "format dtype layout group_size",
    interfaces.Cache: "keys values k_scale v_scale",
    interfaces.Sequences: "block_tables kv_lens cu_query_lens",
    Target: "arch",
}
METHODS = {
    "QuantizedTensor": "from_parts dequantize to with_layout shard",
    "Quantizer": "why_not plan",
    "ScaledMM": "why_not plan",
    "GroupedMM": "why_not plan",
    "MoE": "why_not plan",
    "SwiGLU": "__init__",
    "PagedAttention": "why_not plan",
    "Linear": "__init__ forward from_linear",
    "ColumnParallelLinear": "__init__ forward from_layer",
    "RowParallelLinear": "__init__ forward from_layer",
    "Experts": "__init__ forward",
    "ParallelExperts": "__init__ forward",
    "Embedding": "__init__ forward from_embedding",
    "QATLinear": "__init__ forward",
}


def signature(function):
    """Without annotations, which each Python prints in its own way."""
    found = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in found.parameters.values()]
    return inspect.Signature(parameters)


def described(path, value):
    if inspect.ismodule(value):
        for name in value.__all__:
            yield from described(f"{path}.{name}", getattr(value, name))
    elif not inspect.isclass(value):
        yield f"{path}{signature(value)}"
    elif issubclass(value, enum.Enum):
        yield from (f"{path}.{member.name} = {member.value!r}" for member in value)
    elif issubclass(value, Exception):
        yield f"{path}: {value.__base__.__name__}"
    else:
        for name in METHODS[value.__name__].split():
            yield from described(f"{path}.{name}", getattr(value, name))


def commands():
    for name, command in sorted(typer.main.get_command(app).commands.items()):
        for parameter in command.params:
            option = parameter.opts[0] + "..." * parameter.multiple
            default = "by the machine" if option == "--jobs" else parameter.default
            yield f"lowprec {name} {option} {'required' if parameter.required else f'= {default}'}"


def public_api():
    yield from described("lowprec", lowprec)
    for record, fields in RECORDS.items():
        present = {*dir(record), *inspect.get_annotations(record)}
        yield f"{record.__name__} has {', '.join(name for name in fields.split() if name in present)}"
    yield f"recipes: {', '.join(RECIPES)}"
    yield f"layouts: {', '.join(PUBLIC_LAYOUTS)}"
    yield f"operations: {', '.join(interfaces.OPERATIONS)}"
    yield from (f"{name.upper()} = {field.default!r}" for name, field in Settings.model_fields.items())
    yield from commands()


def test_names_signatures_flags_and_commands_are_as_released():
    assert list(public_api()) == (Path(__file__).parents[1] / "public_api.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*public_api(), sep="\n")
