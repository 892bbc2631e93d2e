"""Which GEMMs `hopper` takes."""

from lowprec.backends.nvidia.hopper.base import (
    CompiledHere,
    input_limits,
    missing_tools,
    needs_triton_to,
    wrong_chip,
)
from lowprec.backends.nvidia.hopper.tiles import (
    BLOCK_K,
    MMA_N,
    Source,
    Tile,
    as_multiplied,
    candidates,
    fills_chip,
    recodes_weight,
)
from lowprec.backends.torch_mm import TorchMM
from lowprec.backends.triton.support import dequantizes_weight
from lowprec.envconfig.settings import Settings
from lowprec.formats import FN, FP8_BLOCK, Format, family
from lowprec.formats.layouts import LINEAR, PREPARED
from lowprec.interfaces import FusedPlan, MMPlan, MMProblem, ScaledMM, unmet
from lowprec.interfaces.tuning import Tunable

_LARGE_WEIGHT = 2**24
_NARROW_WEIGHT = 1024
_K_WORTH_SPLITTING = 4096
_MOST_W8A16_ROWS = 2048
_LONG_K = 8192
_TALLEST_TILE = 256
_LIKELY_TILES = 6
_TORCH_TILE = 128 * 128
_FEW_ROWS = "triton is faster at so few rows"
_OUTER_SCALED = (Format.FP8_TENSOR, Format.FP8_TOKEN)


def _block_scale_limits(problem: MMProblem, source: Source) -> list[str]:
    reasons = input_limits(problem.a, problem.w)
    if source.is_fp4:
        return unmet((problem.w.layout == PREPARED, "the weight is not prepared for Hopper")) + reasons
    return reasons + unmet(
        (problem.w.layout == LINEAR, "the weight's scales are not in the linear layout"),
        # A step's scales are read as one word.
        (problem.n % 4 == 0 and problem.k % BLOCK_K == 0, f"N must be a multiple of 4 and K of {BLOCK_K}"),
    )


def _operand_limits(problem: MMProblem) -> list[str]:
    a = problem.a
    w = problem.w
    if (source := Source.of(problem)).has_block_scales:
        return _block_scale_limits(problem, source)
    in_blocks = (a.format, a.group_size, w.format) == (Format.FP8_GROUP, FP8_BLOCK, Format.FP8_BLOCK)
    return unmet(
        (w.dtype == FN and (a.dtype == FN or not a.format), f"its FP8 codes must be {FN}"),
        (
            in_blocks or (a.format in (None, *_OUTER_SCALED) and w.format in _OUTER_SCALED),
            "its scales span whole rows, or are 1x128 by 128x128",
        ),
        (w.layout == LINEAR, "the weight was prepared for AITER; prepare it again"),
        # Rows are copied in 16 bytes, and results are stored in fours.
        (problem.n % 4 == 0 and problem.k % 16 == 0, "N must be a multiple of 4 and K of 16"),
    )


def _against_thin_programs(problem: MMProblem, settings: Settings) -> list[str]:
    """Triton's start sooner, but take more instructions to decode 4 bits, and cannot share K among SMs."""
    if problem.n <= _NARROW_WEIGHT:
        is_faster = problem.k >= _K_WORTH_SPLITTING and not problem.gate
    else:
        is_faster = problem.n * problem.k >= _LARGE_WEIGHT and fills_chip(problem)
    if not is_faster:
        return [_FEW_ROWS]
    # The host bounds eager decoding, and has three tensor maps to fill in for each launch.
    return unmet((settings.lowprec_cuda_graphs, "triton launches sooner, and LOWPREC_CUDA_GRAPHS is off"))


def _against_torch(problem: MMProblem, settings: Settings) -> list[str]:
    """Nothing counts where torch cannot run: the GEMM would fall to Triton, which is slower."""
    if "torch" in settings.lowprec_disabled_backends or TorchMM().why_not(problem.unfused, settings):
        return []
    rows = problem.row_bucket
    # In one wave we gain by starting, ending and filling the chip. Over a long K only the last counts.
    waves = rows * problem.n / (_TORCH_TILE * problem.target.num_sms)
    torch_fills_chip = rows >= 256 and 0.9 <= waves <= 1
    return unmet(
        (not problem.is_tensorwise or rows <= 256, "torch is faster at so many rows"),
        (not torch_fills_chip or problem.k <= _LONG_K, "torch is as fast over so long a K"),
    )


class HopperMM(CompiledHere, Tunable, ScaledMM):
    """FP8 by FP8, and 16-bit values by an FP8, an MXFP8 or a prepared 4-bit weight."""

    formats = family("nvfp4", "fp8", "mx")
    quantizes_with = "triton"
    applies_gate = True

    def why_not(self, problem: MMProblem, settings: Settings) -> list[str]:
        if reasons := wrong_chip(problem.target):
            return reasons
        needs_triton = problem.w.family != "fp8" and problem.a.format
        return (
            missing_tools(problem.target)
            + _operand_limits(as_multiplied(problem))
            + unmet(
                (not problem.batched, "it has no batched GEMM"),
                (problem.a.dtype.itemsize <= 2, "a is float32"),
                (problem.out_dtype.itemsize == 2, "its output is 16-bit"),
            )
            + (needs_triton_to("decode its input", settings) if needs_triton else [])
            + (needs_triton_to("apply its gate", settings) if problem.gate else [])
        )

    def drawbacks(self, problem: MMProblem, settings: Settings) -> list[str]:
        """Where another kernel was measured faster."""
        rows = problem.row_bucket
        if recodes_weight(problem):
            return []
        if Source.of(problem).is_fp4:
            return _against_thin_programs(problem, settings) if rows <= MMA_N else []
        if Source.of(problem) is not Source.W8A8:
            return unmet(
                (rows > 8, _FEW_ROWS),
                (
                    rows <= _MOST_W8A16_ROWS or not dequantizes_weight(problem),
                    "triton is faster at so many rows",
                ),
            )
        return unmet((rows > 4, _FEW_ROWS)) + _against_torch(problem, settings)

    def fuses_quantize(self, problem: MMProblem) -> bool:
        """An emulated GEMM needs no codes, and an FP8 GEMM gets ready while its input is quantized."""
        if problem.quantize is None or problem.target.sm != 90:
            return False
        if Source.of(problem).has_block_scales:
            return problem.is_w4a4 or problem.quantize.format is Format.FP8_TOKEN
        return problem.quantize.format in (*_OUTER_SCALED, Format.FP8_GROUP)

    def with_same_kernel(self, small: MMProblem, problem: MMProblem) -> MMProblem:
        """Each tile is a kernel of its own, and needs rows enough to fill it."""
        rows = max(small.row_bucket, min(problem.row_bucket, _TALLEST_TILE))
        return small._replace(row_bucket=rows, tiled_like=(problem.row_bucket, problem.n, problem.k))

    def plan(self, problem: MMProblem) -> MMPlan | FusedPlan:
        from lowprec.backends.nvidia.hopper import gemm

        return gemm.plan(problem)

    def tiles(self, problem: MMProblem) -> list[Tile]:
        return list(candidates(Source.of(problem), problem.row_bucket, problem.n))

    def likely_tiles(self, problem: MMProblem) -> list[Tile]:
        from lowprec.backends.nvidia.hopper import gemm

        return gemm.tiles_by_model(problem)[:_LIKELY_TILES]

    def plan_with(self, problem: MMProblem, tile: Tile) -> MMPlan | FusedPlan:
        from lowprec.backends.nvidia.hopper import gemm

        return gemm.plan(problem, tile)
