"""Mixtures of experts: `grouped_mm`, and `moe` for a whole layer."""
