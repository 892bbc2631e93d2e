"""Backends whose times are known, and the clock that reads them. Nothing here is really timed."""

import itertools
import os
import time
from typing import NamedTuple

import torch

import lowprec
from lowprec.backends import BACKENDS
from lowprec.interfaces.tuning import Tunable

USUAL_COST = 100.0
SLOW_TO_LAUNCH = "sluggish"
runs = []
_calls = itertools.count()


class Tile(NamedTuple):
    width: int
    depth: int


SIDES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
OWN = Tile(1, 1)
BEST = Tile(128, 32)


def bowl(tile, rows):
    """The usual cost at OWN, and half of it at BEST, twelve steps away."""
    steps = sum(abs(SIDES.index(one) - SIDES.index(two)) for one, two in zip(tile, BEST, strict=True))
    return USUAL_COST * (0.5 + steps / 24)


def clock(rivals, args):
    """Runs each rival, and takes its cost from the kernel that really ran."""
    times = {}
    for name, run in rivals.items():
        run(*args)
        times[name] = runs[-1][-1]
    return times


def host_clock(rivals, args):
    return {name: 50.0 if name == SLOW_TO_LAUNCH else 25.0 for name in rivals}


class Priced(lowprec.ScaledMM):
    """The reference, at `cost(tile, rows)`. `fault(result)` gives what it returns."""

    def __init__(self, name, cost=lambda tile, rows: USUAL_COST, fault=lambda out: out):
        self.name, self.cost, self.fault = name, cost, fault

    def why_not(self, problem, settings):
        return []

    def plan(self, problem):
        return self.plan_with(problem, OWN)

    def plan_with(self, problem, tile):
        right = BACKENDS["reference"].find(self.operation).plan(problem)

        def run(a, w, bias):
            runs.append((self.name, tile, self.cost(tile, a.shape[0])))
            return self.fault(right(a, w, bias))

        return run


class Tiled(Priced, Tunable):
    def tiles(self, problem):
        return [Tile(*sides) for sides in itertools.product(SIDES, SIDES)]

    def likely_tiles(self, problem):
        return [OWN]


def fast(tile, rows):
    return 1.0


def one_wrong_value(out):
    out[..., -1, -1] += out.float().square().mean().sqrt() / 4
    return out


def unwritten_column(out):
    return torch.cat([out[..., :-1], torch.empty_like(out[..., :1])], -1)


def other_bits_each_time(out):
    out.view(torch.int16)[0, 0] ^= next(_calls) % 2
    return out


def raises(out):
    raise RuntimeError("out of resources")


def register_disasters():
    """The fastest are those that die, hang or err. The last to be registered is the rules' choice."""
    faults = {
        "exits": lambda out: os._exit(3),
        "hangs": lambda out: time.sleep(1000),
        "errs": one_wrong_value,
    }
    for name, fault in faults.items():
        lowprec.register_backend(name, Priced(name, fast, fault))
    lowprec.register_backend("sound", Priced("sound", lambda tile, rows: USUAL_COST / 4))
    lowprec.register_backend("usual", Priced("usual"))
