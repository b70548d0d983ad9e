"""Sizes of memory as messages show them."""

from math import ceil


def format_size(size_bytes: int) -> str:
    """Format a size for a message: in MiB, or from 10 GiB on in GiB."""
    if size_bytes >= 10 * 2**30:
        return f"{size_bytes / 2**30:,.1f} GiB"
    return f"{size_bytes / 2**20:,.0f} MiB"


def round_up_size(size_bytes: int) -> int:
    """Round up to a size that `format_size` shows as it is, so that the amount shown is enough."""
    if size_bytes > 10 * 2**30:
        return ceil(size_bytes * 10 / 2**30) * 2**30 // 10
    return ceil(size_bytes / 2**20) * 2**20
