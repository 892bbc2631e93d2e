"""What a compiled kernel takes of its chip."""

import re
import subprocess
import tempfile

_WORD_BYTES = 4


def spilled_registers(kernel):
    """For each thread. AMD's scalar registers are left out, since they spill into vector ones."""
    if "amdgcn" in kernel.asm:
        code = kernel.asm["amdgcn"]
        scratch = int(re.search(r"\.private_segment_fixed_size: (\d+)", code)[1])
        return max(int(re.search(r"\.vgpr_spill_count: (\d+)", code)[1]), scratch // _WORD_BYTES)
    from triton import knobs

    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return int(re.search(r"STACK:(\d+)", usage)[1]) // _WORD_BYTES
