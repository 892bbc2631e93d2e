"""Checking that the layers which an engine joins have one NVFP4 global scale."""

from collections.abc import Mapping

from lowprec.nn.joined import joined_groups


def mismatched(global_scales: Mapping[str, float]) -> list[list[str]]:
    """The joined groups whose layers have different global scales, which an engine would misread."""
    groups = joined_groups(global_scales)
    return [group for group in groups if len({global_scales[name] for name in group}) > 1]
