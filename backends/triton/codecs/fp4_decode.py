"""Reading tiles of NVFP4 and MXFP4, for use inside kernels."""

import triton
import triton.language as tl
from packaging.version import Version

from lowprec.backends.triton.codecs.e8m0 import as_bfloat16, decode_e8m0, decode_e8m0_words, scale_e2m1_pair
from lowprec.backends.triton.codecs.numerics import decode_e4m3, narrow

# NVFP4 is loaded as code * scale / TILE_FACTOR. That is exact in both 16-bit types, and it saves a multiply.
TILE_FACTOR = tl.constexpr(2.0**7)
_KEEPS_PAIRS = tl.constexpr(Version(triton.__version__).release >= (3, 8))


@triton.jit
def _decode_scales(
    pair: tl.tensor, MX: tl.constexpr, DTYPE: tl.constexpr, SM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The two E4M3 scales of a uint16, each times the power of two that `_decode_pair` needs.

    With MX, `pair` is one decoded scale that stands for both.
    """
    if MX:
        first = pair
        second = first
    elif SM >= 89 and DTYPE.is_bf16():
        first, second = tl.inline_asm_elementwise(
            """{
            .reg .b32 both, factor, zero; .reg .b16 a, b; .reg .f32 x, y;
            cvt.rn.f16x2.e4m3x2 both, $2;
            mov.b32 {a, b}, both;
            cvt.f32.f16 x, a;
            cvt.f32.f16 y, b;
            cvt.rn.bf16x2.f32 both, y, x;
            mov.b32 factor, 0x7B007B00;
            mov.b32 zero, 0x80008000;
            fma.rn.bf16x2 both, both, factor, zero;
            mov.b32 {$0, $1}, both;
            }""",
            "=h,=h,h",
            [pair],
            (tl.bfloat16, tl.bfloat16),
            is_pure=True,
            pack=1,
        )
    else:
        first = decode_e4m3((pair & 0xFF).to(tl.uint8), False, SM)
        second = decode_e4m3((pair >> 8).to(tl.uint8), False, SM)
        if SM >= 80 and DTYPE.is_bf16():
            first = (first.to(tl.float32) * 2.0**119).to(DTYPE)
            second = (second.to(tl.float32) * 2.0**119).to(DTYPE)
        else:
            first *= 2.0**7
            second *= 2.0**7
    return first, second


@triton.jit
def _in_bfloat16(words: tl.tensor, J: tl.constexpr, SM: tl.constexpr) -> tl.tensor:
    """The two nibbles of a byte share the first step, which sets each sign apart from its magnitude.

    byte J // 2    ........ SEEMseem
    apart          S...s..E EM.eem..
    """
    signs = words << 8 if J < 2 else words
    magnitudes = words << 2 if J < 2 else words >> 6
    if SM:
        # LLVM would merge these masks into the last, and share nothing.
        apart = tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, 0x88008800, 0xE4;", "=r,r,r", [signs, magnitudes], tl.uint32, True, 1
        )
    else:
        apart = signs & 0x88008800 | magnitudes & 0x01DC01DC
    return (apart << (4 - 4 * (J % 2))) & 0x81C081C0


@triton.jit
def _decode_pair(
    words: tl.tensor,
    J: tl.constexpr,
    scale: tl.tensor,
    MX: tl.constexpr,
    FOLDED: tl.constexpr,
    DTYPE: tl.constexpr,
    SM: tl.constexpr,
) -> tl.tensor:
    """Nibbles J and J + 4 of each word, times `scale`, joined on a new last axis.

    A code's bits, set into a 16-bit float, are its value times a power of two; 0.5 is a subnormal.

        bfloat16   s 000000ee m000000    value * 2^-126
        float16    s 000ee m000000000    value * 2^-14

    A FOLDED scale includes the inverse of that power. MX's can overflow so.
    """
    if MX or (SM >= 80 and DTYPE.is_bf16()):
        low, high = scale_e2m1_pair(_in_bfloat16(words, J, SM), scale, FOLDED, SM)
    else:
        SHIFT: tl.constexpr = 4 * (J % 2)
        nibbles = (words >> (8 * (J // 2))) & (0x000F000F << SHIFT)
        both = ((nibbles << (12 - SHIFT)) | (nibbles << (9 - SHIFT))) & 0x8E008E00
        if SM >= 80:
            low, high = tl.inline_asm_elementwise(
                "{ .reg .b32 s, p; mov.b32 s, {$3, $3}; mul.rn.f16x2 p, $2, s; mov.b32 {$0, $1}, p; }",
                "=h,=h,r,h",
                [both, scale],
                (tl.float16, tl.float16),
                is_pure=True,
                pack=1,
            )
        else:
            low = both.to(tl.uint16).to(tl.float16, bitcast=True) * scale
            high = (both >> 16).to(tl.uint16).to(tl.float16, bitcast=True) * scale
            low = narrow(low.to(tl.float32), DTYPE)
            high = narrow(high.to(tl.float32), DTYPE)
    return tl.join(low, high)


@triton.jit
def _decode_words(
    words: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    MX: tl.constexpr,
    FOLDED: tl.constexpr,
    DTYPE: tl.constexpr,
    SM: tl.constexpr,
) -> tl.tensor:
    """Three new axes: [h, j % 2, j // 2] is nibble j + 4h, scaled by `first` for j < 2, else `second`."""
    return tl.join(
        tl.join(
            _decode_pair(words, 0, first, MX, FOLDED, DTYPE, SM),
            _decode_pair(words, 1, first, MX, FOLDED, DTYPE, SM),
        ),
        tl.join(
            _decode_pair(words, 2, second, MX, FOLDED, DTYPE, SM),
            _decode_pair(words, 3, second, MX, FOLDED, DTYPE, SM),
        ),
    )


@triton.jit
def load_runs(rows: tl.tensor, start: tl.tensor, LENGTH: tl.constexpr, end: tl.constexpr) -> tl.tensor:
    """LENGTH items from `start` in each row; zeros from `end` on, unless that is None."""
    columns = (start + tl.arange(0, LENGTH))[None, :]
    if end is None:
        items = tl.load(rows[:, None] + columns)
    else:
        items = tl.load(rows[:, None] + columns, mask=columns < end, other=0)
    return items


@triton.jit
def scale_offsets(row: tl.tensor, column: tl.tensor, BLOCKS: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """Where the scale of a stored row lies, in a public layout. The tiles are defined in layouts.py."""
    if LAYOUT == "linear":
        offsets = row * BLOCKS + column
    else:
        TILE_ROWS: tl.constexpr = 8 if LAYOUT == "8x4" else 128
        place = (row & (TILE_ROWS - 1)).to(tl.int32)
        if LAYOUT == "8x4":
            line = place
        elif LAYOUT == "sm103":
            line = place // 4 % 4 * 32 + place // 16 * 4 + place % 4
        else:
            line = place % 32 * 4 + place // 32
        offsets = (
            (row - place) * ((BLOCKS + 3) // 4 * 4) + line * 4 + (column // 4 * (4 * TILE_ROWS) + column % 4)
        )
    return offsets


@triton.jit
def load_block_scales(
    scale: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    LENGTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    MASK_K: tl.constexpr,
    LAYOUT: tl.constexpr,
    RUN: tl.constexpr = 1,
) -> tl.tensor:
    """LENGTH scale bytes from `start` in each row, or with a RUN of 4 their words. Padding is never read."""
    columns = (start + RUN * tl.arange(0, LENGTH // RUN))[None, :]
    scales = scale + scale_offsets(rows[:, None], columns, BLOCKS, LAYOUT)
    if RUN > 1:
        scales = scales.to(tl.pointer_type(tl.uint32))
    if MASK_K:
        codes = tl.load(scales, mask=columns < BLOCKS, other=0)
    else:
        codes = tl.load(scales)
    return codes


@triton.jit
def load_e8m0(
    scale: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    LENGTH: tl.constexpr,
    BLOCKS: tl.constexpr,
    MASK_K: tl.constexpr,
    LAYOUT: tl.constexpr,
    SM: tl.constexpr,
) -> tl.tensor:
    """The same, decoded to bfloat16. Triton prefetches no load of under four bytes a thread."""
    RUN: tl.constexpr = 4 if LENGTH % 4 == 0 and BLOCKS % 4 == 0 else 1
    codes = load_block_scales(scale, rows, start, LENGTH, BLOCKS, MASK_K, LAYOUT, RUN)
    if RUN == 4:
        scales = decode_e8m0_words(codes, SM)
    else:
        scales = as_bfloat16(decode_e8m0(codes))
    return scales


@triton.jit
def tile_rows(
    row_tile: tl.tensor, n: tl.tensor, COUNT: tl.constexpr, PAIRED: tl.constexpr, RUN: tl.constexpr = 16
) -> tl.tensor:
    """The COUNT rows of a tile. Those past `n` repeat the last.

    A PAIRED matrix has two halves of `n` rows, and its tile takes RUN rows of each in turn.
    """
    index = row_tile * COUNT + tl.arange(0, COUNT)
    if PAIRED:
        rows = tl.minimum(index // (2 * RUN) * RUN + index % RUN, n - 1) + index // RUN % 2 * n
    else:
        rows = tl.minimum(index, n - 1)
    return rows.to(tl.int64)


@triton.jit
def unpaired(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The gate's and up's rows of a PAIRED tile's results."""
    gate, up = x.reshape(x.shape[0] // 32, 2, 16, x.shape[1]).permute(0, 2, 3, 1).split()
    return gate.reshape(x.shape[0] // 2, x.shape[1]), up.reshape(x.shape[0] // 2, x.shape[1])


@triton.jit
def by_slices(tile: tl.tensor, SLICES: tl.constexpr, RUN: tl.constexpr) -> tl.tensor:
    """[rows, columns] as [SLICES * rows, blocks, RUN], where a block has RUN items."""
    ROWS: tl.constexpr = tile.shape[0]
    WIDTH: tl.constexpr = tile.shape[1] // SLICES
    return tile.reshape(ROWS, SLICES, WIDTH).permute(1, 0, 2).reshape(SLICES * ROWS, WIDTH // RUN, RUN)


@triton.jit
def load_fp4(
    data: tl.tensor,
    scale: tl.tensor,
    row_tile: tl.tensor,
    step: tl.tensor,
    n: tl.tensor,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
    MASK_K: tl.constexpr,
    LAYOUT: tl.constexpr,
    IN_FOURS: tl.constexpr,
    MX: tl.constexpr,
    DTYPE: tl.constexpr,
    SM: tl.constexpr,
    PAIRED: tl.constexpr = False,
    FOLDED: tl.constexpr = False,
) -> tl.tensor:
    """Decode one tile of BLOCK_N by SLICES * BLOCK_K values, as [SLICES * BLOCK_N, BLOCK_K].

    MXFP4 comes as bfloat16, whatever DTYPE is. FOLDED halves the multiplies of a prepared one, but a block
    whose scale is over 2 then comes as infinities and NaN.
    The rows are those of `tile_rows`. With MASK_K, columns past K are zero. With IN_FOURS, a prepared
    tile has the column order of `in_fours`. All the reshapes and permutes here only rename registers:
    the prepared layout, drawn in layouts.py, already gives each lane the values that it feeds.
    """
    SPAN: tl.constexpr = SLICES * BLOCK_K
    words_base = data.to(tl.pointer_type(tl.uint32))
    if LAYOUT == "prepared":
        bands = tile_rows(row_tile, n // 16, BLOCK_N // 16, PAIRED, 1)
        words = load_runs(
            words_base + bands * (2 * K), step * (2 * SPAN), 2 * SPAN, 2 * K if MASK_K else None
        )
        # The scales of 32 values: two bytes, or MX's one.
        if MX:
            fours = scale.to(tl.pointer_type(tl.uint32)) + bands * (K // 8)
            pairs = decode_e8m0_words(
                load_runs(fours, step * (SPAN // 8), SPAN // 8, K // 8 if MASK_K else None), SM, FOLDED
            )
        else:
            twos = scale.to(tl.pointer_type(tl.uint16)) + bands * (K // 2)
            pairs = load_runs(twos, step * (SPAN // 2), SPAN // 2, K // 2 if MASK_K else None)
        words = words.reshape(BLOCK_N // 16, SLICES, BLOCK_K // 64, 8, 4, 2, 2).permute(1, 0, 5, 3, 2, 6, 4)
        pairs = pairs.reshape(BLOCK_N // 16, SLICES, BLOCK_K // 64, 8, 2, 2).permute(1, 0, 4, 3, 2, 5)
        first, second = _decode_scales(pairs.reshape(SLICES * BLOCK_N, BLOCK_K // 32, 1), MX, DTYPE, SM)
        values = _decode_words(
            words.reshape(SLICES * BLOCK_N, BLOCK_K // 32, 4), first, second, MX, FOLDED or not MX, DTYPE, SM
        )
        if IN_FOURS:
            values = values.permute(0, 1, 5, 2, 4, 3)
        else:
            values = values.permute(0, 1, 5, 4, 2, 3)
    else:
        rows = tile_rows(row_tile, n, BLOCK_N, PAIRED)
        words = load_runs(
            words_base + rows * (K // 8), step * (SPAN // 8), SPAN // 8, K // 8 if MASK_K else None
        )
        BLOCK: tl.constexpr = 32 if MX else 16
        if MX:
            codes = load_e8m0(scale, rows, step * (SPAN // 32), SPAN // 32, K // 32, MASK_K, LAYOUT, SM)
        else:
            codes = load_block_scales(scale, rows, step * (SPAN // 16), SPAN // 16, K // 16, MASK_K, LAYOUT)
        words = by_slices(words, SLICES, BLOCK // 8)
        codes = by_slices(codes, SLICES, 1)
        first, _ = _decode_scales(codes if MX else codes.to(tl.uint16), MX, DTYPE, SM)
        values = _decode_words(words, first, first, MX, not MX, DTYPE, SM).permute(0, 1, 2, 3, 5, 4)
    return values.reshape(SLICES * BLOCK_N, BLOCK_K)


@triton.constexpr_function
def reads_in_fours(layout: str, slices: int, sm: int) -> bool:
    """With the wrong answer, each decoded weight would pass through shared memory to reach its lane."""
    # Hopper and data-centre Blackwell have a better instruction than mma.sync, but not for batched dots.
    uses_mma_sync = slices > 1 or sm < 90 or sm >= 120
    return layout == "prepared" and uses_mma_sync and not (sm and _KEEPS_PAIRS)


@triton.jit
def in_fours(x: tl.tensor) -> tl.tensor:
    """Reorder each 16 columns as 0 1 8 9, 2 3 10 11, and so on.

    For mma.sync, Triton before 3.8 gives a lane four adjacent columns where the hardware has two pairs.
    Renaming the columns of both operands alike leaves the GEMM as it is, and moves no data between lanes.
    """
    return x.reshape(x.shape[0], x.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(x.shape)
