"""Layers that a serving engine joins into one GEMM.

vLLM gives such a group one NVFP4 global scale, and computes wrong results if the checkpoint's differ.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

# Names under one parent module, from the `packed_modules_mapping`s and weight loaders of vLLM 0.36.
# A model has only some of a row's names. Sharing a scale that no engine joins costs next to nothing.
_JOINED = (
    # Attention, with the gates and indexers that some models project in the same GEMM
    ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_a_proj", "g_proj", "output_gate_proj"),
    ("q_proj", "index_q_proj", "index_k_proj", "indexer.q_proj", "indexer.k_proj", "forget_gate.f_a_proj"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("wq", "wk", "wv", "weights_proj"),
    ("linear_q", "linear_k", "linear_v"),
    ("query_net", "key_net", "value_net"),
    ("key_proj", "value_proj"),
    ("wq_du", "wk_dv", "wv_dv", "wr_du", "gate_attn", "attn_sink_proj"),
    # Latent and compressed attention
    ("q_a_proj", "kv_a_proj_with_mqa", "g_proj"),
    ("q_a_proj", "kv_proj"),
    ("gate_proj", "kv_proj"),
    ("wq_a", "wkv", "wgate"),
    ("key_gate_projection", "key_value_projection"),
    # Linear attention
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    # Gated MLPs
    ("gate_proj", "up_proj", "dense_h_to_4h"),
    ("w1", "w3"),
    ("fc1", "fc3"),
    ("c_fc_0", "c_fc_1"),
    # Hyper-connections
    ("input_mix_weight_down", "block_inject_weight"),
)
# transformers puts these in a module of their own, and saves them beside the others.
_NESTED = {name for row in _JOINED for name in row if "." in name}
# PEFT, and models that clip a layer's input, hold the layer inside a module that has its name.
_WRAPPERS = re.compile(r"(\.base_layer|\.linear)+$")


def joined_groups(names: Iterable[str]) -> list[list[str]]:
    """The groups of two or more of these layers that an engine joins. No name is in two groups."""
    children: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in names:
        layer = _WRAPPERS.sub("", name)
        parent, _, child = layer.rpartition(".")
        if (nested := f"{parent.rpartition('.')[2]}.{child}") in _NESTED:
            parent = parent.rpartition(".")[0]
            child = nested
        children[parent][child].append(name)
    return [
        [name for child, found in siblings.items() if child in group for name in found]
        for siblings in children.values()
        for group in merge_overlapping(siblings.keys() & row for row in _JOINED)
        if len(group) > 1
    ]


def merge_overlapping(groups: Iterable[Iterable[str]]) -> list[set[str]]:
    """The connected components: groups that have a name in common become one."""
    component_of: dict[str, set[str]] = {}
    for group in groups:
        merged = set().union(*(component_of.get(name, {name}) for name in group))
        component_of |= dict.fromkeys(merged, merged)
    return list({id(component): component for component in component_of.values()}.values())
