"""Kinds of fault that users of NVFP4 and FP8 have met in other libraries. Most gave wrong numbers in silence.

A test that rules one out carries its name. To run those of one kind: pytest -m 'fault(kind="ties")'
"""

KINDS = {
    # NVFP4
    "scale-padding": "the padding of tiled scales keeps whatever the memory held",
    "short-buffer": "whole tiles of scales are written into a buffer that is sized for the rows",
    "leaking-row": "NaN or Inf in one row changes the others",
    "scale-dtype": "a global scale is read as float32 whatever its type, or overflows its input's type",
    "tiny-tensor": "a tensor of zeros or tiny values gets an infinite scale",
    "no-saturation": "a block scale over 448 becomes NaN",
    "subnormal-scale": "a subnormal block scale is flushed, clamped or misread",
    "ties": "a value halfway between two codes goes to the odd one",
    "unrounded-scale": "codes are made with a scale other than the one that is stored",
    "narrow-sum": "a sum overflows 16 bits before it is scaled",
    "fused-differs": "SiLU and quantize give other bytes together than apart",
    # Checkpoints and modules
    "shared-scale": "joined weights all take the scale of the largest",
    "scale-direction": "a checkpoint's global scale multiplies where it should divide",
    "foreign-checkpoint": "a missing tensor or an unknown packing loads as if all were well",
    "cast-codes": "a cast or a copy of a layer converts its codes as if they were numbers",
    "reload-under-graph": "a captured graph reads stale or twice-packed weights after a load",
    # FP8 and products
    "zero-block": "a block of zeros is divided by a scale of zero",
    "negative-zero": "fn's -0 becomes fnuz's NaN",
    "fn-as-fnuz": "bytes of one FP8 type are read as the other",
    "two-maxima": "fnuz stops at 224 in one place and at 240 in another",
    "double-rounding": "float32 goes through float16 on its way to FP8",
    "dense-input": "a view is read as a contiguous matrix",
    "padded-stride": "a weight's width is taken for its row stride",
    "scale-order": "column-major scales are read row by row",
    "crossed-group": "one step along K spans two groups and applies one scale",
    "alignment": "a size that no tile divides is refused or cut off",
    "empty-batch": "an empty tensor launches a kernel or gets the wrong shape",
    "offsets": "an offset wraps around at 2^31",
    "grid-axis": "rows or batches lie on a grid axis that ends at 65,535",
    # Experts
    "idle-expert": "an expert with no tokens, or an odd number, shifts or spoils the rows of another",
    "skipped-id": "an expert id of -1 is used as an index",
    "repeated-expert": "a token's second slot on one expert is dropped",
    "routing-weight": "the routing weight is applied twice, on the wrong side, or not to the bias",
    "token-order": "a token's bits depend on its place among an expert's tokens",
    "gate-and-up": "gate and up are swapped, or their halves are read as interleaved",
    "dropped-clamp": "an activation's limit or offset is left out",
    "expert-scales": "an expert's gate and up, or two experts, are read under one scale",
    "unreached-expert": "an expert that calibration never reached gets an unusable scale",
    "unread-experts": "fused experts load without their scales, or are never quantized",
    "expert-shard": "a rank's share of an expert cuts a block of scales, or mixes its gate and up",
    # The KV cache
    "dropped-kv-scale": "attention accepts the cache's scales and does not apply them",
    "stale-slot": "the unused slots of a page reach the result",
    "padding-entry": "the padding of a captured batch is attended to, or written",
    "vanishing-weights": "small probabilities round to zero in FP8",
    # Flags, choice and compilation
    "flag-spelling": "a flag's value is taken for off because of its spelling",
    "partial-gate": "the flag, the chip and the package are not checked together",
    "false-reason": "a fallback blames the wrong thing",
    "chip-family": "a chip gets a kernel because its capability is high enough",
    "first-device": "device 0 answers for the tensor's own",
    "lazy-build": "work that is done at the first call breaks a trace",
    "launch-race": "a product starts before the quantize that feeds it has finished",
}
