"""What follows a layer's first load: compiling its kernels, and telling vLLM and the user about them."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal

import torch
from vllm.logger import init_logger

from lowprec.checkpoints.dialects.base import Scheme
from lowprec.envconfig.state import reload
from lowprec.integrations.vllm.rows import Rows
from lowprec.interfaces import row_bucket

# vLLM prints only what is logged below its own name.
_log = init_logger("vllm.lowprec")
CACHE_KEY = "lowprec_layers"
# vLLM computes a prompt's logits this many rows at a time.
_MOST_HEAD_ROWS = 1024

Role = Literal[
    "linear layer",
    "linear layer after lowprec's norm",
    "linear layer with a fused quantize",
    "linear layer with a fused gate",
    "head",
    "embedding",
    "layer of experts",
]


def _spans(backends: dict[int, set[str]]) -> str:
    """Such as "triton to 64 rows, then hopper"."""
    by_rows = [(rows, " and ".join(sorted(names))) for rows, names in sorted(backends.items())]
    runs = [(names, max(run)[0]) for names, run in groupby(by_rows, key=lambda each: each[1])]
    return ", then ".join([*(f"{names} to {rows} rows" for names, rows in runs[:-1]), runs[-1][0]])


class StartUp:
    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self.dtype: torch.dtype = engine.model_config.dtype
        self.device = torch.device(engine.device_config.device)
        if self.device.type != "cpu":
            self.device = torch.device(self.device.type, torch.accelerator.current_device_index())
        self.unfinished: set[Any] = set()  # the methods whose layers are still to be loaded
        self._kinds: set[Any] = set()
        self._digest = hashlib.sha256()
        self._counts: Counter[tuple[str, Scheme]] = Counter()
        self._backends: dict[Any, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
        if not engine.model_config.enforce_eager:
            os.environ.setdefault("LOWPREC_CUDA_GRAPHS", "1")
            reload()

    def most_rows(self, role: Role) -> int:
        scheduler = self.engine.scheduler_config
        if role == "head":
            return min(scheduler.max_num_batched_tokens, max(scheduler.max_num_seqs, _MOST_HEAD_ROWS))
        # Experts see the tokens of every data-parallel rank.
        ranks = self.engine.parallel_config.data_parallel_size if role == "layer of experts" else 1
        return scheduler.max_num_batched_tokens * ranks

    def finish(self, method: Any, layer: torch.nn.Module, weights: Sequence[Rows], role: Role) -> None:
        """The method's `warm_up` runs the layer on some tokens, and yields each scheme with its backend."""
        if method not in self.unfinished:
            return
        self.unfinished.remove(method)
        shapes = [(name, each.dtype, each.shape, each.stride()) for name, each in layer.named_parameters()]
        kind = repr((role, [(each.scheme, each.packing, each.kept) for each in weights], shapes))
        self.change_cache_key(kind)
        self._counts.update((role, scheme) for scheme in dict.fromkeys(each.scheme for each in weights))
        if kind not in self._kinds:
            self._kinds.add(kind)
            for power in range(row_bucket(self.most_rows(role)).bit_length()):
                with torch.no_grad():
                    for scheme, backend in method.warm_up(layer, 1 << power):
                        self._backends[role, scheme][1 << power].add(str(backend))
        if not self.unfinished:
            _log.info("lowprec runs %s.", "; ".join(map(self._described, self._counts)))

    def _described(self, kind: tuple[str, Scheme]) -> str:
        role, scheme = kind
        count = self._counts[kind]
        layers = role if count == 1 else role.replace("layer", "layers")
        return f"{count} {layers} ({scheme}) on {_spans(self._backends[kind])}"

    def change_cache_key(self, kind: str) -> None:
        """A compiled graph holds layouts and fusions, which follow flags that vLLM's cache ignores."""
        self._digest.update(kind.encode())
        self.engine.additional_config = {
            **self.engine.additional_config,
            CACHE_KEY: self._digest.hexdigest(),
        }
