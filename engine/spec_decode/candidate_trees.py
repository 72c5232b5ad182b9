"""The draft trees that the speculation options allow."""

from rollout.engine.config import EngineConfig
from rollout.engine.scheduler.draft_tree import NO_DRAFT_TREE, DraftTreeShape, build_draft_tree
from rollout.kernels.tables import MAX_TREE_NODE_COUNT

# (depth, node count). Each shape needs its own CUDA graphs, and a node count that is a power of two
# wastes no padding in them.
CANDIDATE_TREE_SHAPES = ((1, 2), (2, 3), (3, 4), (5, 6), (7, 8), (7, 16))
DEFAULT_TOP_K = 4


def build_candidate_trees(
    config: EngineConfig, default_max_node_count: int = MAX_TREE_NODE_COUNT
) -> list[DraftTreeShape]:
    """Return one fixed tree, or else trees of increasing size that start with `NO_DRAFT_TREE`.

    `default_max_node_count` applies if the options fix neither the depth nor the node count.
    """
    if config.speculative_algorithm is None:
        return [NO_DRAFT_TREE]
    top_k = config.speculative_eagle_topk
    max_node_count = config.speculative_num_draft_tokens
    if config.enable_deterministic_inference:
        # Only a chain stores its keys at the same KV indices as decoding without drafts, so only
        # a chain keeps the reduction order of attention.
        top_k = 1

    fixed_depth = config.speculative_num_steps
    if fixed_depth is not None:
        if top_k is None:
            top_k = 1 if max_node_count is None else DEFAULT_TOP_K
        if max_node_count is None:
            max_node_count = min(fixed_depth * top_k + 1, MAX_TREE_NODE_COUNT)
        return [build_draft_tree(fixed_depth, top_k, max_node_count)]

    if max_node_count is None:
        max_node_count = max(
            node_count
            for _, node_count in CANDIDATE_TREE_SHAPES
            if node_count <= default_max_node_count
        )
    trees_by_node_count = {NO_DRAFT_TREE.node_count: NO_DRAFT_TREE}
    for depth, node_count in CANDIDATE_TREE_SHAPES:
        tree = build_draft_tree(
            depth=min(depth, max_node_count - 1),
            top_k=top_k or DEFAULT_TOP_K,
            node_count=min(node_count, max_node_count),
        )
        trees_by_node_count[tree.node_count] = tree
    return list(trees_by_node_count.values())
