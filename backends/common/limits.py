"""Limits that several vendors' kernels share."""

from lowprec.interfaces import MMProblem, unmet


def fp4_mma_limits(problem: MMProblem) -> list[str]:
    """What the NVFP4 GEMMs of CUTLASS and cuBLASLt both need."""
    return unmet(
        (problem.target.has_fp4_mma, f"{problem.target.arch} has no FP4 tensor cores"),
        (problem.out_dtype.itemsize == 2, "its NVFP4 GEMM has 16-bit output only"),
        (
            not problem.per_row_global_scale,
            "it takes one global scale for each operand, not one for each row",
        ),
    )
