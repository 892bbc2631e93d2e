"""The `hopper` backend: kernels in CUDA C++, for the warp specialization and clusters that Triton lacks.

The modules that launch them import Triton and CUDA's bindings, so they are imported when a plan is made.
"""

from lowprec.backends.nvidia.hopper.attention import HopperAttention
from lowprec.backends.nvidia.hopper.dense import HopperMM
from lowprec.backends.nvidia.hopper.experts import HopperGroupedMM, HopperMoE

IMPLEMENTATIONS = (HopperMM(), HopperGroupedMM(), HopperMoE(), HopperAttention())
