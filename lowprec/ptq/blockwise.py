"""The methods that use calibration, `gptq` and `refine`. Each block sees what the quantized ones give."""

from collections import defaultdict
from functools import reduce

import torch

from lowprec.nn.selection import matrix
from lowprec.ptq import gptq
from lowprec.ptq.calibration import Batch
from lowprec.ptq.conversion import Conversion, progress
from lowprec.ptq.descent import descend
from lowprec.ptq.refine import Refinement, token_weights
from lowprec.ptq.regression import Regression
from lowprec.ptq.sequential import SequentialRunner, block_of
from lowprec.ptq.weights import quantize_weight, shared_global_scale


class BlockByBlock:
    def __init__(self, conversion: Conversion, batches: list[Batch]) -> None:
        self.conversion = conversion
        self.model = conversion.model
        self.batches = batches
        self.scales: dict[str, torch.Tensor | None] = {}
        for group in conversion.groups:
            limit = conversion.earlier_scales.get(group[0])
            self.scales |= dict.fromkeys(
                group, shared_global_scale(conversion.weights(group).values(), limit)
            )

    def _replace(self, name: str, hessian: torch.Tensor | None, regression: Regression | None = None) -> None:
        values = matrix(self.model.get_submodule(name))
        format = self.conversion.recipes[name].weights
        scale = self.scales[name]
        if hessian is None or not hessian.trace() > 0:
            weight = quantize_weight(values, format, self.conversion.rounding(name), scale)
        elif regression is None:
            weight = gptq.refine(values, quantize_weight(values, format, "nearest", scale), hessian)
        else:
            with torch.autocast(values.device.type, enabled=False):
                target = regression.corrected(values)
                start = quantize_weight(target.to(values.dtype), format, "nearest", scale)
                weight = descend(target, gptq.refine(target, start, hessian), hessian)
        self.conversion.install(name, weight)

    def _by_gptq(self, runner: SequentialRunner, block: str, weights: list[str], experts: list[str]) -> None:
        conversion = self.conversion
        recorder = conversion.experts.recorder(experts)
        hessians = runner.hessians(block, conversion.layers(weights), conversion.inputs, recorder)
        for name in weights:
            own = [hessians.pop(layer) for layer in conversion.tied[name] if layer in hessians]
            self._replace(name, reduce(torch.add, own) if own else None)
        for name in experts:
            conversion.experts.replace(name)

    def _by_refine(self, refinement: Refinement, block: str, weights: list[str]) -> None:
        for stage in refinement.stages(block, {name: self.conversion.tied[name] for name in weights}):
            for name in list(stage):
                regression = stage.pop(name)
                self._replace(name, regression.hessian, regression)

    def replace_all(self, description: str) -> None:
        conversion = self.conversion
        reached = [name for name, layers in conversion.tied.items() if conversion.inputs.keys() & layers]
        weights, experts = defaultdict(list), defaultdict(list)
        for name in reached:
            weights[block_of(self.model, name)].append(name)
        for name in conversion.tied.keys() - reached:
            self._replace(name, None)
        for name in conversion.experts.selected:
            if name in conversion.experts.statistics:
                experts[block_of(self.model, name)].append(name)
            else:
                conversion.experts.replace(name)
        runner = SequentialRunner(self.model, list(weights | experts), self.batches)
        refinement = None
        if conversion.method == "refine":
            importance = token_weights(self.model, conversion.layers(reached), self.batches)
            refinement = Refinement(runner, conversion.inputs, importance)
        for block in progress(runner.order, description):
            if refinement:
                self._by_refine(refinement, block, weights.pop(block, []))
            if weights[block] or experts[block]:
                self._by_gptq(runner, block, weights[block], experts[block])
            runner.advance(block)
