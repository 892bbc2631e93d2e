"""What the tests of quantize_model share."""

from torch import nn

import lowprec
from lowprec.nn import Linear
from tests.helpers.support import DEVICE


def quantized_names(model):
    return [
        name for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, Linear)
    ]


def stack(count=3):
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(count))).to(DEVICE)


class Watcher(lowprec.Quantizer):
    def __init__(self, before_each):
        self.before_each = before_each

    def why_not(self, problem, settings):
        return []

    def plan(self, problem):
        run = lowprec.backends.reference.ReferenceQuantizer().plan(problem)
        return lambda x, scale: self.before_each() or run(x, scale)
