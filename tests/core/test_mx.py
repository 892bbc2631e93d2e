"""What the MX formats refuse, and what they cost."""

import pytest
import torch

import lowprec
from lowprec import QuantizedTensor
from tests.helpers.support import Sevens, assert_same_values, gaussian

pytestmark = pytest.mark.parametrize("format", ["mxfp4", "mxfp8"])


@pytest.mark.parametrize(
    ("width", "options", "message"),
    [
        (48, {}, "multiple of 32, not 48"),
        (64, {"scale_rule": "ceil"}, "Unknown scale_rule 'ceil'.*rceil"),
        (64, {"scale": 1.0}, "leave scale out"),
        (64, {"global_scale": 1.0}, "leave global_scale out"),
        (64, {"layout": "8x4"}, "only 'linear', '128x4'"),
        (64, {"fp8_dtype": torch.float8_e4m3fnuz}, "fp8_dtype does not apply"),
        (64, {"group_size": 16}, "group_size=16 does not apply"),
    ],
)
def test_a_bad_argument_is_named(format, width, options, message):
    with pytest.raises(ValueError, match=message):
        lowprec.quantize(gaussian(2, width), format, **options)


def test_another_format_takes_no_scale_rule(format):
    with pytest.raises(ValueError, match="scale_rule does not apply to nvfp4"):
        lowprec.quantize(gaussian(2, 64), "nvfp4", scale_rule=lowprec.Format(format).spec.scale_rule)


def test_scales_of_the_wrong_type_or_shape_are_named(format):
    q = lowprec.quantize(gaussian(4, 64), format)
    scale = q.scale.view(torch.uint8)
    assert_same_values(QuantizedTensor.from_parts(q.data, scale, format).dequantize(), q.dequantize())
    with pytest.raises(ValueError, match="scale must be float8_e8m0fnu"):
        QuantizedTensor.from_parts(q.data, scale.view(torch.float8_e4m3fn), format)
    with pytest.raises(ValueError, match=r"scale has shape \(2, 4\)"):
        QuantizedTensor.from_parts(q.data, scale.T, format)


def test_a_shard_may_not_cut_a_block(format):
    with pytest.raises(ValueError, match="multiple of 32"):
        lowprec.quantize(gaussian(4, 96), format).shard(1, 0, 2)


def test_a_scale_costs_a_quarter_of_a_bit_a_value(format):
    w = lowprec.prepare(lowprec.quantize(gaussian(128, 256), format))
    assert 8 * w.nbytes / w.shape.numel() == {"mxfp4": 4.25, "mxfp8": 8.25}[format]


def test_the_codes_are_the_same_on_a_chip_with_fnuz(format):
    with lowprec.testing.pretend("gfx942"):
        q = lowprec.quantize(gaussian(4, 64), format)
        layer = lowprec.nn.Linear(q, activations="fp8_tensor", input_scale=0.1)
        assert layer.input_fp8_dtype() == torch.float8_e4m3fnuz
    assert layer.weight.data.dtype == {"mxfp4": torch.uint8, "mxfp8": torch.float8_e4m3fn}[format]


def test_a_backend_that_does_not_declare_the_format_never_gets_it(format, register):
    class TakesAll(Sevens):
        def why_not(self, problem, settings):
            return []

    register("takes_all", TakesAll())
    x = gaussian(128, 128)
    for a, w in (
        (x, lowprec.quantize(x, format)),
        (lowprec.quantize(x, format), lowprec.quantize(x, "nvfp4")),
    ):
        rejected = lowprec.explain(lowprec.scaled_mm, a, w).rejected
        assert list(rejected["takes_all"]) == [f"it does not declare the format {format}"]
