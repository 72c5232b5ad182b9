import torch

from rollout.kernels.grammar import DEAD_GRAMMAR_STATE, NO_GRAMMAR_TABLE, GrammarState
from rollout.kernels.tables import PADDING_INDEX
from tests.utils.kernel_inputs import make_decode_batch, make_int32_tensor, make_request_state
from tests.utils.kernels import assert_kernel_matches_reference

VOCAB_SIZE = 5000
STATE_COUNT = 30
CLASS_COUNT = 70


def test_automata_advance_along_a_tree_and_mask_the_logits():
    requests = make_request_state(
        4, length=[6, 4, 5, 7], prompt_length=[2, 4, 1, 3], max_length=[30] * 4
    )
    batch_rows = [3, 0, PADDING_INDEX, 1, 2]
    tokens, history = make_decode_batch(requests, 4, batch_rows)
    # Nodes 1 and 2 are children of the root, and node 3 is a child of node 1.
    tokens.ancestor_mask.view(4, -1)[2:] = ~0b10
    history.token_ids.random_(VOCAB_SIZE)
    table = [
        torch.zeros(3),
        torch.randint(CLASS_COUNT, (VOCAB_SIZE,)),
        torch.randint(DEAD_GRAMMAR_STATE, STATE_COUNT, (STATE_COUNT * CLASS_COUNT,)),
    ]
    grammars = GrammarState(
        tables=torch.cat(table).short(),
        table_offset=make_int32_tensor([3, 3, NO_GRAMMAR_TABLE, 3]),
        class_count=make_int32_tensor([CLASS_COUNT] * 4),
        row_state=make_int32_tensor([0, 0, 0, 5]),
        consumed_length=make_int32_tensor([0, 0, 0, 6]),
        token_state=make_int32_tensor([STATE_COUNT] * len(tokens.row)),
    )
    grammars = assert_kernel_matches_reference(
        "advance_grammar_states",
        tokens=tokens,
        root_count=len(batch_rows),
        requests=requests,
        history=history,
        grammars=grammars,
        vocab_size=VOCAB_SIZE,
    )["grammars"]
    assert grammars.consumed_length.tolist() == [6, 4, 0, 7]
    assert len(grammars.token_state.unique()) > 3

    logits = torch.randn(len(tokens.row), VOCAB_SIZE)
    logits = assert_kernel_matches_reference(
        "apply_grammar_masks", logits=logits, tokens=tokens, grammars=grammars
    )["logits"]
    assert logits.isinf().any()
    assert logits[grammars.token_state == DEAD_GRAMMAR_STATE].isfinite().all()


def test_bitmasks_apply_to_their_tokens_only():
    logits = assert_kernel_matches_reference(
        "apply_token_bitmasks",
        logits=torch.randn(3, VOCAB_SIZE),
        token_indices=make_int32_tensor([2, 0]),
        bitmasks=torch.randint(-(2**31), 2**31, (2, VOCAB_SIZE // 32 + 1), dtype=torch.int32),
    )["logits"]
    assert logits.isinf().any(1).tolist() == [True, False, True]
