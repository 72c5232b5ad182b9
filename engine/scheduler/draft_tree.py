"""The sizes of draft token trees. The device chooses each row's tree structure in every step."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise


@dataclass(frozen=True, kw_only=True)
class DraftTreeShape:
    """How many nodes each row verifies in one step. The root is the row's newest token.

    A draft pass finds `top_k` candidate children for each node that the previous pass added. It
    then adds the most probable candidates of all nodes so far. A row whose drafts are confident
    thus gets a deep tree, and any other row a wide one.
    """

    pass_widths: tuple[int, ...]  # the number of nodes that each draft pass adds
    top_k: int

    @property
    def node_count(self) -> int:
        return 1 + sum(self.pass_widths)

    @property
    def depth(self) -> int:
        """The maximum number of draft tokens on a path from the root."""
        return len(self.pass_widths)

    @property
    def is_chain(self) -> bool:
        """Whether each node is always the child of the node before it."""
        return self.top_k == 1

    @cached_property
    def nodes_by_pass(self) -> list[range]:
        """The root's index, and then the indices of the nodes that each pass adds."""
        boundaries = accumulate((1, *self.pass_widths), initial=0)
        return [range(start, end) for start, end in pairwise(boundaries)]


def build_draft_tree(depth: int, top_k: int, node_count: int) -> DraftTreeShape:
    """Spread `node_count` nodes, including the root, evenly over `depth` passes.

    The tree has fewer nodes if `top_k` gives too few candidates.
    """
    pass_widths: list[int] = []
    unused_candidate_count = top_k
    for remaining_pass_count in range(depth, 0, -1):
        remaining_node_count = node_count - 1 - sum(pass_widths)
        width = min(remaining_node_count // remaining_pass_count, unused_candidate_count)
        unused_candidate_count += width * (top_k - 1)
        pass_widths.append(width)
    can_branch = sum(pass_widths) > 1
    return DraftTreeShape(pass_widths=tuple(pass_widths), top_k=top_k if can_branch else 1)


NO_DRAFT_TREE = build_draft_tree(depth=0, top_k=1, node_count=1)
