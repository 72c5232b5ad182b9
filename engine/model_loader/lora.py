"""Maps LoRA deltas onto the weights and shards of the weight table."""

from itertools import pairwise

from rollout.engine.layers.weight_table import WeightTable
from rollout.engine.model_loader.weight_schema import WeightSchema
from rollout.weight_sync import LoraDelta


def split_lora_delta(schema: WeightSchema, delta: LoraDelta) -> list[LoraDelta]:
    """Validate `delta` and return one two-dimensional delta for each weight that it changes."""
    name = schema.normalize_name(delta.name)
    schema.check_tensor(name, delta.shape, delta.lora_a.dtype)
    fused_spec = schema.get_fused_spec(name)
    if fused_spec is None:
        return [delta._replace(name=name)]
    row_ranges = pairwise(fused_spec.row_offsets)
    return [
        delta.select_rows(start, end)._replace(name=component_name)
        for component_name, (start, end) in zip(fused_spec.component_names, row_ranges, strict=True)
    ]


def shard_lora_delta(table: WeightTable, delta: LoraDelta) -> LoraDelta:
    """Return the part of a `split_lora_delta` result that applies to this rank's shard."""
    shard = table.shards[table.aliases.get(delta.name, delta.name)]
    end = shard.start + shard.length
    if shard.dim == 0:
        return delta.select_rows(shard.start, end)
    return delta.select_columns(shard.start, end)
