"""The recipes that `hopper` runs, and how many blocks of each cluster size an H100 holds."""

RECIPES = ("fp8_w8a8", "fp8_w8a8_block", "fp8_w8a16", "nvfp4_w4a16")
H100 = {1: 132, 2: 132, 3: 117, 4: 120}
