"""The constants of `rollout.kernels.tables` as constexprs, the only globals a kernel can read."""

import triton.language as tl

from rollout.kernels import tables

NULL_PAGE = tl.constexpr(tables.NULL_PAGE)
PADDING_INDEX = tl.constexpr(tables.PADDING_INDEX)
CAUSAL_ANCESTOR_MASK = tl.constexpr(tables.CAUSAL_ANCESTOR_MASK)
MAX_TREE_NODE_COUNT = tl.constexpr(tables.MAX_TREE_NODE_COUNT)
MAX_CANDIDATE_COUNT = tl.constexpr(tables.MAX_CANDIDATE_COUNT)
CANDIDATE_CONFIDENCE = tl.constexpr(tables.CANDIDATE_CONFIDENCE)
NO_SPLIT = tl.constexpr(tables.NO_SPLIT)
WORK_ITEM_FIELD_COUNT = tl.constexpr(tables.WORK_ITEM_FIELD_COUNT)
INVALID_TOKEN_ID = tl.constexpr(tables.INVALID_TOKEN_ID)
STATUS_RUNNING = tl.constexpr(tables.RequestStatus.RUNNING.value)
STATUS_STOP = tl.constexpr(tables.RequestStatus.STOP.value)
STATUS_LENGTH = tl.constexpr(tables.RequestStatus.LENGTH.value)
STATUS_FAILED = tl.constexpr(tables.RequestStatus.FAILED.value)
