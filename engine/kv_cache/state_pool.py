"""Host-side management of the slots that hold recurrent state, with a prefix cache over them.

A recurrent layer cannot resume from KV pages: a prefix hit also needs a snapshot of the state at
exactly that token. A slot stores its state at the last multiple of `FOLD_INTERVAL` tokens, which
includes no draft token and is a page boundary. So a copy of any slot is such a snapshot.
"""

from collections import OrderedDict
from collections.abc import Collection
from typing import NamedTuple

from rollout.engine.array_utils import Int32Array, Int64Array
from rollout.engine.resolved_config import ResolvedConfig
from rollout.kernels.gated_delta import FOLD_INTERVAL

# Holds the state of prefill chunks that belong to no request, such as a draft trainer's.
SCRATCH_STATE_SLOT = 0


class StateOps(NamedTuple):
    """The device work on state slots that a prefill batch needs. Each list runs in order."""

    restores: list[tuple[int, int]]  # (source slot, target slot), copied before the chunks.
    forks: list[tuple[int, int]]  # The same, copied after the chunks.
    row_slots: list[tuple[int, int]]  # (row, slot), for the rows that start decoding.


NO_STATE_OPS = StateOps(restores=[], forks=[], row_slots=[])


class Snapshot(NamedTuple):
    slot: int
    is_turn_end: bool  # Taken where a response ended. Only one later request tends to use it.


class StatePool:
    """Gives each row a slot, and keeps snapshots in the others until they are needed."""

    def __init__(self, config: ResolvedConfig) -> None:
        self._slot_count = config.state_slot_count
        self._pages_per_interval = FOLD_INTERVAL // config.page_size
        self._free_slots = list(range(self._slot_count, SCRATCH_STATE_SLOT, -1))
        self._slot_by_row: dict[int, int] = {}
        self._snapshots: OrderedDict[int, Snapshot] = OrderedDict()  # By key, in eviction order.
        self._keys_by_row: dict[int, list[int]] = {}  # The snapshots that a row read or wrote.
        self._continuing_rows: set[int] = set()  # Rows that are the only user of a turn's end.
        self._ops = StateOps(restores=[], forks=[], row_slots=[])
        self._pending_snapshots: list[tuple[int, int]] = []  # (row, key)

    def get_slot(self, row: int) -> int:
        return self._slot_by_row[row]

    def match_prefix(self, page_keys: Int64Array) -> int:
        """Return the page count of the longest prefix of `page_keys` that has a snapshot."""
        keys = page_keys.tolist()
        for page_count in range(len(keys), 0, -1):
            if keys[page_count - 1] in self._snapshots:
                return page_count
        return 0

    def allocate_slots(self, rows: Int32Array, matched_page_keys: Int64Array) -> None:
        """Give each of `rows` a slot, and restore the matched snapshot into that of the first."""
        first_row = int(rows[0])
        keys: list[int] = matched_page_keys[-1:].tolist()
        snapshot = self._snapshots[keys[0]] if keys else None
        if snapshot is not None:
            is_continuation = snapshot.is_turn_end and len(rows) == 1
            self._snapshots.move_to_end(keys[0], last=not is_continuation)
            if is_continuation:
                self._continuing_rows.add(first_row)
        # This may evict the snapshot. It is restored before anything overwrites its slot.
        for row in rows.tolist():
            self._slot_by_row[row] = self._pop_slot()
            self._keys_by_row[row] = keys.copy()
        if snapshot is not None and snapshot.slot != self._slot_by_row[first_row]:
            self._ops.restores.append((snapshot.slot, self._slot_by_row[first_row]))

    def finish_prefill(self, rows: Int32Array, cacheable_page_keys: Int64Array) -> None:
        """Copy the state of the first of `rows` to the others, and to a snapshot."""
        source, *targets = (self._slot_by_row[row] for row in rows.tolist())
        self._ops.forks.extend((source, target) for target in targets)
        self._ops.row_slots.extend(zip(rows.tolist(), [source, *targets], strict=True))
        key = self._get_snapshot_key(cacheable_page_keys)
        if key is not None:
            self._pending_snapshots.append((int(rows[0]), key))
            for row in rows.tolist():
                self._keys_by_row[row].append(key)

    def pop_ops(self) -> StateOps:
        """End a prefill batch. Its snapshots are taken after its chunks, for later batches."""
        for row, key in self._pending_snapshots:
            if key not in self._snapshots:
                slot = self._pop_slot()
                self._ops.forks.append((self._slot_by_row[row], slot))
                self._snapshots[key] = Snapshot(slot=slot, is_turn_end=False)
                # The next turn of such a row will probably match the end of this one instead.
                self._snapshots.move_to_end(key, last=row not in self._continuing_rows)
        self._pending_snapshots.clear()
        ops = self._ops
        self._ops = StateOps(restores=[], forks=[], row_slots=[])
        return ops

    def cache_final_state(self, row: int, page_keys: Int64Array) -> None:
        """Turn the slot of `row` into a snapshot. The device must have stopped the row."""
        key = self._get_snapshot_key(page_keys)
        if key is not None and key not in self._snapshots:
            self._snapshots[key] = Snapshot(slot=self._slot_by_row.pop(row), is_turn_end=True)

    def free_slot(self, row: int) -> None:
        del self._keys_by_row[row]
        self._continuing_rows.discard(row)
        if row in self._slot_by_row:
            self._free_slots.append(self._slot_by_row.pop(row))

    def remove_snapshots(self, row: int) -> None:
        """Remove the snapshots that `row` started from or produced, since they may hold NaN."""
        for key in self._keys_by_row[row]:
            if key in self._snapshots:
                self._free_slots.append(self._snapshots.pop(key).slot)

    def reset_prefix_cache(self) -> None:
        self._free_slots += [snapshot.slot for snapshot in self._snapshots.values()]
        self._snapshots.clear()

    def check_invariants(self, occupied_rows: Collection[int]) -> None:
        """Assert that exactly `occupied_rows` have slots, and that each slot has one use."""
        assert sorted(self._slot_by_row) == sorted(self._keys_by_row) == sorted(occupied_rows)
        cached_slots = [snapshot.slot for snapshot in self._snapshots.values()]
        slots = [*self._free_slots, *self._slot_by_row.values(), *cached_slots]
        assert sorted(slots) == list(range(1, self._slot_count + 1))

    def _get_snapshot_key(self, page_keys: Int64Array) -> int | None:
        """Return the key of the state that a slot stores once it has processed these pages."""
        page_count = len(page_keys) - len(page_keys) % self._pages_per_interval
        return int(page_keys[page_count - 1]) if page_count else None

    def _pop_slot(self) -> int:
        """There are more slots than rows, so one is always free or holds a snapshot."""
        if self._free_slots:
            return self._free_slots.pop()
        _, snapshot = self._snapshots.popitem(last=False)
        return snapshot.slot
