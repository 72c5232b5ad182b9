"""Looks up the KV slots of a step's tokens in the page tables of the window groups."""

from torch import Tensor

from rollout.kernels.tables import NULL_PAGE


def compute_window_slots(
    page_tables: Tensor,
    rows: Tensor,
    kv_indices: Tensor,
    slots: Tensor,
    page_size: int,
    out: Tensor,
) -> None:
    has_page = slots // page_size > NULL_PAGE
    pages = page_tables[:, rows.where(has_page, 0), kv_indices.where(has_page, 0) // page_size]
    out[:, : len(slots)] = (pages * page_size + kv_indices % page_size).where(has_page, slots)
