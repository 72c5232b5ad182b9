"""A LoRA adapter's change to one base weight."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class LoraDelta(NamedTuple):
    """The update `weight += scale * lora_b @ lora_a` of the weight `name`.

    `lora_b` is [rows, rank] and `lora_a` is [rank, columns]. For packed experts, both factors and
    the weight have an additional leading dimension of experts.
    """

    name: str
    lora_a: Tensor
    lora_b: Tensor
    scale: float
    # The trainer's copy of the base weight, which PEFT includes for embeddings and LM heads.
    base_weight: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight."""
        return (*self.lora_b.shape[:-1], self.lora_a.shape[-1])

    def select_rows(self, start: int, end: int) -> "LoraDelta":
        """Return the 2-D delta of a range of the weight's rows.

        The rows of packed experts are numbered consecutively, and the range must lie in one expert.
        """
        if self.lora_b.ndim == 3:
            expert_index, first_row = divmod(start, self.lora_b.shape[1])
            return self._replace(
                lora_a=self.lora_a[expert_index],
                lora_b=self.lora_b[expert_index, first_row : first_row + end - start],
            )
        base_weight = None if self.base_weight is None else self.base_weight[start:end]
        return self._replace(lora_b=self.lora_b[start:end], base_weight=base_weight)

    def select_columns(self, start: int, end: int) -> "LoraDelta":
        """Return the delta of a range of the weight's columns."""
        base_weight = None if self.base_weight is None else self.base_weight[..., start:end]
        return self._replace(lora_a=self.lora_a[..., start:end], base_weight=base_weight)

    def transpose(self) -> "LoraDelta":
        """Return the delta of a weight stored as [inputs, outputs], such as an embedding."""
        return self._replace(lora_a=self.lora_b.mT, lora_b=self.lora_a.mT)

    def unpack_experts(self, expert_count: int) -> "LoraDelta":
        """Convert PEFT's 2-D factors of packed experts to 3-D ones.

        PEFT stores `lora_a` as [experts * rank, columns] and `lora_b` as [rows, rank * experts].
        """
        return self._replace(
            lora_a=self.lora_a.unflatten(0, (expert_count, -1)),
            lora_b=self.lora_b.unflatten(1, (-1, expert_count)).permute(2, 0, 1),
        )


@torch.no_grad()
def merge_lora_deltas(base: Tensor, deltas: Sequence[LoraDelta]) -> Tensor:
    """Return `base` plus `deltas`. A delta's `base_weight` replaces the values of `base`.

    The result is a new tensor in at least float32, so that storing it rounds only once.
    """
    source = base
    for delta in deltas:
        if delta.shape != base.shape:
            raise ValueError(
                f"the adapter of {delta.name} has shape {delta.shape}, "
                f"but the weight has shape {tuple(base.shape)}"
            )
        if delta.base_weight is not None:
            source = delta.base_weight
    merged = source.to(base.device, torch.promote_types(base.dtype, torch.float32), copy=True)
    # Autocast does not lower the precision of in-place operations.
    add_matmul = merged.baddbmm_ if merged.ndim == 3 else merged.addmm_
    for delta in deltas:
        add_matmul(delta.lora_b.to(merged), delta.lora_a.to(merged), alpha=delta.scale)
    return merged


def check_tied_deltas(
    name: str, deltas: Sequence[LoraDelta], tied_name: str, tied_deltas: Sequence[LoraDelta]
) -> None:
    """Raise `ValueError` unless two tied weights have the same LoRA factors.

    Comparing the merged weights would pass until the first optimizer step, because one factor of
    a new adapter is zero.
    """
    if len(deltas) != len(tied_deltas) or not all(map(_has_equal_factors, deltas, tied_deltas)):
        raise make_tied_weights_error(name, tied_name)


def make_tied_weights_error(name: str, tied_name: str) -> ValueError:
    return ValueError(
        f"tie_word_embeddings makes {name} and {tied_name} one tensor, but the adapter trains them "
        "separately: remove both from the adapter, or set ensure_weight_tying=True in LoraConfig. "
        "Tied LoRA factors must also stay in shared memory, which a cast (pass "
        "autocast_adapter_dtype=False to get_peft_model), a move to another device or FSDP undoes"
    )


def _has_equal_factors(delta: LoraDelta, other: LoraDelta) -> bool:
    return (
        delta.scale == other.scale
        and torch.equal(delta.lora_a, other.lora_a)
        and torch.equal(delta.lora_b, other.lora_b)
    )
