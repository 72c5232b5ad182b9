"""The fixed KV segments of batch-invariant attention.

The softmax of each segment starts from an empty state, and the segments are merged from left to
right. Segments grow with the position so that their number stays small: 16 up to 4,096 keys, and
8 more for each doubling of the length.
"""

import numpy as np

# A boundary is multiple * MIN_SEGMENT_LENGTH * 2**n, where multiple < SEGMENT_MULTIPLE_LIMIT.
MIN_SEGMENT_LENGTH = 256
SEGMENT_MULTIPLE_LIMIT = 16
_BASE_BOUNDARIES = np.arange(SEGMENT_MULTIPLE_LIMIT) * MIN_SEGMENT_LENGTH
SEGMENT_BOUNDARIES = np.unique(_BASE_BOUNDARIES[:, None] << np.arange(19))

# The row_max of a softmax state without keys. It is finite so that two of them subtract to 0.
EMPTY_ROW_MAX = -1e30
