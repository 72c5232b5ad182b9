"""The names and shapes of a model's weights, for validating tensors without holding the model."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rollout.engine.layers.spec import ModelSpec
from rollout.engine.memory.region import make_meta_arena
from rollout.engine.model_loader.block_fp8 import SCALE_SUFFIX, get_scale_shape, is_block_fp8_tensor
from rollout.engine.model_loader.kv_scales import KVScaleSchema, is_kv_scale_name
from rollout.engine.models.backends import get_weights_class
from rollout.engine.models.mtp import MtpWeights, build_mtp_head_spec
from rollout.kernels.fp8 import E4M3
from rollout.weight_sync import TORCH_WRAPPER_SEGMENTS

NamedTensors = Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]

DRAFT_PREFIX = "draft."
# Name segments that torch.compile, DDP, activation checkpointing, FSDP and PEFT insert.
WRAPPER_SEGMENTS = TORCH_WRAPPER_SEGMENTS | {"base_layer"}
MIXTRAL_SEGMENTS = {
    "block_sparse_moe": "mlp",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}
# Projections that a sender may concatenate along dimension 0.
FUSED_PROJECTIONS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}
# transformers 5 stores all experts of a layer in these [experts, rows, columns] tensors.
PACKED_EXPERT_PROJECTIONS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "down_proj": ("down_proj",),
}
FLOAT_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# Older checkpoints store the RoPE frequencies, which the engine computes from the config.
IGNORED_NAME_SUFFIX = "rotary_emb.inv_freq"


class WeightChunk(NamedTuple):
    """A validated weight, or consecutive rows of it. The chunks of a weight arrive in order."""

    name: str
    rows: Tensor
    first_row: int = 0


class FusedWeightSpec(NamedTuple):
    """Several weights sent as one tensor: fused projections, or the packed experts of a layer."""

    shape: tuple[int, ...]
    component_names: list[str]
    # The first row of each component, then the total. Rows are numbered across experts.
    row_offsets: list[int]


class DraftWeightSchema(Protocol):
    """The weights of a draft model, which senders address with `DRAFT_PREFIX`."""

    @property
    def shapes(self) -> Mapping[str, torch.Size]:
        """The shape of each weight, by its name without the prefix."""

    def resolve_name(self, name: str) -> str | None:
        """Return the key in `shapes` for a prefixed name, or None if the tensor is unused."""

    def check_tensor(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> None:
        """Raise ValueError unless such a tensor may be written to the prefixed `name`."""

    def read_checkpoint(self, path: str, load_format: str) -> dict[str, Tensor] | None:
        """Return a draft checkpoint's tensors by prefixed name, or None for another checkpoint."""


def normalize_weight_name(name: str) -> str:
    """Remove the segments that training wrappers add, and translate Mixtral's checkpoint names."""
    segments = [
        MIXTRAL_SEGMENTS.get(segment, segment)
        for segment in name.split(".")
        if segment not in WRAPPER_SEGMENTS
    ]
    return ".".join(segments).removeprefix("base_model.model.")


class WeightSchema:
    """Resolves the names that trainers and checkpoints use to those of the weight table.

    `shapes` holds the full, unsharded shape of each weight, and `aliases` maps a tied name to the
    name in `shapes`. `mtp_shapes` has the weights of an MTP head that drafts, which are optional.
    """

    def __init__(
        self, spec: ModelSpec, dtype: torch.dtype, draft_schema: DraftWeightSchema | None = None
    ) -> None:
        table = get_weights_class(spec)(spec, dtype, 0, 1, make_meta_arena()).table
        self.shapes = {name: tensor.shape for name, tensor in table.tensors.items()}
        self.shapes |= table.unflattened_shapes
        self._mtp = spec.mtp
        self.mtp_shapes: dict[str, torch.Size] = {}
        if spec.mtp is not None:
            mtp_table = MtpWeights(build_mtp_head_spec(spec), dtype, make_meta_arena()).table
            self.mtp_shapes = {name: tensor.shape for name, tensor in mtp_table.tensors.items()}
        self._all_shapes = self.shapes | self.mtp_shapes
        self.aliases = table.aliases
        self.dtype = dtype
        self._draft_schema = draft_schema
        self._naming = spec.weight_naming
        # Qwen3-VL's checkpoints store packed experts as [experts, columns, rows].
        self._accepts_transposed_experts = spec.rope.pair_axes != ()
        self.accepts_block_fp8 = spec.has_block_scales
        self.kv_scales = KVScaleSchema(spec)
        self._alternative_names = {
            normalize_weight_name(other): name for other, name in table.alternative_names.items()
        }
        self._ignored_patterns = [re.compile(pattern) for pattern in table.ignored_patterns]
        self._fused_specs = {
            name: FusedWeightSpec(
                shape=weight.shape,
                component_names=weight.component_names,
                row_offsets=self._get_row_offsets(weight.component_names),
            )
            for name, weight in table.concatenated_weights.items()
        }

    def normalize_name(self, name: str) -> str:
        """Remove the segments that training wrappers add, and apply the family's renames."""
        # Most names need no rewriting, and an MoE model has tens of thousands of them.
        if name in self.shapes:
            return name
        name = normalize_weight_name(name)
        if not name.startswith(DRAFT_PREFIX):
            for old, new in self._naming.renames:
                name = name.replace(old, new)
        return self._alternative_names.get(name, name)

    def is_ignored(self, name: str) -> bool:
        """Return whether `name` is a tensor that the engine accepts but does not store."""
        name = self.normalize_name(name)
        if name not in self.shapes and any(
            pattern.search(name) for pattern in self._ignored_patterns
        ):
            return True
        if name.endswith(IGNORED_NAME_SUFFIX):
            return True
        if is_kv_scale_name(name):
            return self.kv_scales.find_layer(name) is None
        return name.startswith(self._naming.ignored_prefixes) and not self.is_mtp_name(name)

    def has_checksum(self, name: str) -> bool:
        """Return whether a sender's checksum for `name` is verified."""
        return not (self.is_ignored(name) or is_kv_scale_name(name))

    def is_mtp_name(self, name: str) -> bool:
        """Return whether a normalized name is in an MTP head that drafts."""
        if self._mtp is None or not name.startswith(self._mtp.prefix):
            return False
        return not name.startswith(self._mtp.ignored_prefixes)

    def resolve_name(self, name: str) -> str:
        """Return the key in `shapes` for the name of a single weight of the target model."""
        name = self.normalize_name(name)
        stored_name = self.aliases.get(name, name)
        if stored_name not in self.shapes:
            raise ValueError(f"the model has no weight named {name!r}")
        return stored_name

    def resolve_draft_name(self, name: str) -> str | None:
        """Return the draft model's name for a prefixed name, or None if the tensor is unused."""
        return self._get_draft_schema(name).resolve_name(name)

    def read_draft_checkpoint(self, path: str, load_format: str) -> dict[str, Tensor] | None:
        """Return the tensors at `path` if the engine has a draft model and `path` holds one."""
        if self._draft_schema is None:
            return None
        return self._draft_schema.read_checkpoint(path, load_format)

    def get_components(self, name: str) -> tuple[list[str], tuple[int, ...]]:
        """Return the stored weights that `name` refers to, and the shape of the tensor `name`."""
        if name.startswith(DRAFT_PREFIX):
            draft_name = self.resolve_draft_name(name)
            if draft_name is not None:
                return [draft_name], self._get_draft_schema(name).shapes[draft_name]
        fused_spec = self.get_fused_spec(name)
        if fused_spec is not None:
            return fused_spec.component_names, fused_spec.shape
        name = self.normalize_name(name)
        if name in self.mtp_shapes:
            return [name], self.mtp_shapes[name]
        stored_name = self.resolve_name(name)
        return [stored_name], self.shapes[stored_name]

    def get_fused_spec(self, name: str) -> FusedWeightSpec | None:
        """Return the layout of a fused or packed tensor, or None if `name` is not one."""
        name = self.normalize_name(name)
        if name in self._all_shapes:
            return None
        if name not in self._fused_specs:
            fused_spec = self._build_fused_spec(name)
            if fused_spec is None:
                return None
            self._fused_specs[name] = fused_spec
        return self._fused_specs[name]

    def split_fused_chunk(self, chunk: WeightChunk) -> list[WeightChunk]:
        """Split a chunk of a fused tensor into chunks of its components. Others pass unchanged."""
        fused_spec = self.get_fused_spec(chunk.name)
        if fused_spec is None:
            return [chunk]
        rows = chunk.rows
        if len(fused_spec.shape) == 3 and rows.shape[-1] != fused_spec.shape[-1]:
            if rows.ndim != 3:
                raise ValueError(f"{chunk.name} is transposed, so it must fit in one bucket")
            rows = rows.transpose(1, 2)
        rows = rows.flatten(0, -2) if rows.ndim > 2 else rows
        offsets = fused_spec.row_offsets
        start = chunk.first_row
        end = start + len(rows)
        component_indices = range(bisect_right(offsets, start) - 1, bisect_left(offsets, end))
        split_points = [offsets[index] - start for index in component_indices[1:]]
        return [
            WeightChunk(
                name=fused_spec.component_names[index],
                rows=component_rows,
                first_row=max(start - offsets[index], 0),
            )
            for index, component_rows in zip(
                component_indices, rows.tensor_split(split_points), strict=False
            )
        ]

    def check_tensor(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> None:
        """Raise ValueError unless the model has a weight `name` that can take such a tensor."""
        if name.startswith(DRAFT_PREFIX):
            self._get_draft_schema(name).check_tensor(name, shape, dtype)
            return
        if is_kv_scale_name(name):
            self.kv_scales.check_tensor(name, shape, dtype)
            return
        is_scale = self.accepts_block_fp8 and name.endswith(SCALE_SUFFIX)
        _, expected_shape = self.get_components(
            name.removesuffix(SCALE_SUFFIX) if is_scale else name
        )
        if is_scale:
            expected_shape = get_scale_shape(expected_shape)
        if tuple(shape) != expected_shape and not self._is_transposed(name, shape):
            raise ValueError(
                f"{name} has shape {tuple(shape)}, but the model's is {tuple(expected_shape)}"
            )
        is_fp8_matrix = self.accepts_block_fp8 and dtype == E4M3 and len(shape) > 1 and not is_scale
        if dtype not in FLOAT_DTYPES and not is_fp8_matrix:
            raise ValueError(f"{name} must hold floating-point data, not {dtype}")

    def check_tied_equal(
        self, name: str, tensor: Tensor, tied_name: str, tied_tensor: Tensor
    ) -> None:
        """Raise ValueError if two tied weights differ after conversion to the engine's dtype."""
        if not torch.equal(tensor.to(tied_tensor.device, self.dtype), tied_tensor.to(self.dtype)):
            raise ValueError(
                f"{name} differs from {tied_name}, but tie_word_embeddings makes them one tensor"
            )

    def iter_chunks(self, tensors: NamedTensors) -> Iterator[WeightChunk]:
        """Validate named tensors and yield one chunk per weight, with fused tensors split.

        A list or dict is validated completely before the first chunk is yielded. An iterator is
        validated one tensor at a time.
        """
        if not isinstance(tensors, Sequence | Mapping):
            yield from self._iter_validated_chunks(tensors)
            return
        chunks = list(self._iter_validated_chunks(tensors))
        self.check_tied_chunks(chunks)
        yield from chunks

    def check_tied_chunks(self, chunks: Iterable[WeightChunk]) -> None:
        """Raise ValueError if `chunks`, which are whole weights, give tied names unequal values."""
        by_name = {chunk.name: chunk.rows for chunk in chunks}
        for alias, stored_name in self.aliases.items():
            if alias in by_name and stored_name in by_name:
                self.check_tied_equal(alias, by_name[alias], stored_name, by_name[stored_name])

    def _iter_validated_chunks(self, tensors: NamedTensors) -> Iterator[WeightChunk]:
        pairs = tensors.items() if isinstance(tensors, Mapping) else tensors
        for pair in pairs if isinstance(pairs, Iterable) else [pairs]:
            match pair:
                case (str(name), Tensor() as tensor):
                    pass
                case _:
                    raise ValueError("named_tensors must hold (name, tensor) pairs")
            if self.is_ignored(name):
                continue
            self.check_tensor(name, tensor.shape, tensor.dtype)
            if tensor.is_meta:
                raise ValueError(f"{name} must hold data, but is on the meta device")
            chunk = WeightChunk(name=self.normalize_name(name), rows=tensor)
            if is_block_fp8_tensor(name, tensor.dtype):
                yield chunk  # It is split together with its other half.
            else:
                yield from self.split_fused_chunk(chunk)

    def _is_transposed(self, name: str, shape: Sequence[int]) -> bool:
        fused_spec = self.get_fused_spec(name)
        if fused_spec is None or len(shape) != 3 or not self._accepts_transposed_experts:
            return False
        return (shape[0], shape[2], shape[1]) == fused_spec.shape

    def _get_draft_schema(self, name: str) -> DraftWeightSchema:
        if self._draft_schema is None:
            raise ValueError(
                f"{name} is a draft model weight, but the engine has no draft model: "
                "set speculative_algorithm"
            )
        return self._draft_schema

    def _get_row_offsets(self, component_names: list[str]) -> list[int]:
        return [0, *accumulate(self._all_shapes[part][0] for part in component_names)]

    def _build_fused_spec(self, name: str) -> FusedWeightSpec | None:
        module, _, last_segment = name.rpartition(".")
        is_packed = module.endswith(".experts") and last_segment in PACKED_EXPERT_PROJECTIONS
        component_names: list[str] = []
        expert_count = 0
        if is_packed:
            while f"{module}.{expert_count}.down_proj.weight" in self._all_shapes:
                expert_count += 1
            projections = PACKED_EXPERT_PROJECTIONS[last_segment]
            if f"{module}.0.{last_segment}.weight" in self.shapes:  # stored without splitting
                projections = (last_segment,)
            for expert_id in range(expert_count):
                for projection in projections:
                    component_names.append(f"{module}.{expert_id}.{projection}.weight")
        else:
            for fused_name, projections in FUSED_PROJECTIONS.items():
                if fused_name in name:
                    component_names += [name.replace(fused_name, part) for part in projections]
        if not component_names or any(part not in self._all_shapes for part in component_names):
            return None

        row_offsets = self._get_row_offsets(component_names)
        row_count = row_offsets[-1]
        trailing_shape = self._all_shapes[component_names[0]][1:]
        if is_packed:
            shape = (expert_count, row_count // expert_count, *trailing_shape)
        else:
            shape = (row_count, *trailing_shape)
        return FusedWeightSpec(
            shape=shape, component_names=component_names, row_offsets=row_offsets
        )
