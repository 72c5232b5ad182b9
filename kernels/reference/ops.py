"""The torch implementations of `KernelOps`."""

from rollout.kernels.reference import (
    all_reduce,
    attention,
    batch_invariant,
    draft,
    draft_block,
    draft_features,
    draft_tree,
    fp8,
    gated_delta,
    grammar,
    latent_attention,
    linear,
    logprob_details,
    lora,
    moe,
    ngram,
    norm_rope,
    penalties,
    request_state,
    sampling,
    top_k_top_p,
    vocab_parallel_sampling,
    window_slots,
)


class ReferenceOps:
    """The default ops on the CPU."""

    compute_logits = staticmethod(linear.compute_logits)
    add_lora_delta = staticmethod(lora.add_lora_delta)
    apply_lora_swiglu = staticmethod(lora.apply_lora_swiglu)
    run_fused_moe = staticmethod(moe.run_fused_moe)
    add_shared_expert_output = staticmethod(moe.add_shared_expert_output)
    publish_partial_sums = staticmethod(all_reduce.publish_partial_sums)
    apply_add_rms_norm = staticmethod(norm_rope.apply_add_rms_norm)
    compute_qk_mean_squares = staticmethod(norm_rope.compute_qk_mean_squares)
    compute_rope_cos_sin = staticmethod(norm_rope.compute_rope_cos_sin)
    apply_rope_and_store_kv = staticmethod(norm_rope.apply_rope_and_store_kv)
    store_latent_kv = staticmethod(latent_attention.store_latent_kv)
    absorb_queries = staticmethod(latent_attention.absorb_queries)
    expand_values = staticmethod(latent_attention.expand_values)
    get_max_tile_tokens = staticmethod(attention.get_max_tile_tokens)
    run_paged_attention = staticmethod(attention.run_paged_attention)
    compute_window_slots = staticmethod(window_slots.compute_window_slots)
    apply_output_gate = staticmethod(norm_rope.apply_output_gate)
    prepare_gated_delta_tiles = staticmethod(gated_delta.prepare_gated_delta_tiles)
    run_gated_delta = staticmethod(gated_delta.run_gated_delta)
    fold_gated_delta_state = staticmethod(gated_delta.fold_gated_delta_state)
    prepare_decode_tokens = staticmethod(request_state.prepare_decode_tokens)
    advance_grammar_states = staticmethod(grammar.advance_grammar_states)
    apply_grammar_masks = staticmethod(grammar.apply_grammar_masks)
    apply_token_bitmasks = staticmethod(grammar.apply_token_bitmasks)
    apply_penalties_and_bias = staticmethod(penalties.apply_penalties_and_bias)
    compute_top_k_top_p_thresholds = staticmethod(top_k_top_p.compute_top_k_top_p_thresholds)
    sample_tokens = staticmethod(sampling.sample_tokens)
    summarize_logits_shard = staticmethod(vocab_parallel_sampling.summarize_logits_shard)
    sample_from_summaries = staticmethod(vocab_parallel_sampling.sample_from_summaries)
    accept_and_append_tokens = staticmethod(request_state.accept_and_append_tokens)
    record_logprob_details = staticmethod(logprob_details.record_logprob_details)
    prepare_draft_inputs = staticmethod(draft.prepare_draft_inputs)
    gather_block_logits = staticmethod(draft_block.gather_block_logits)
    find_draft_candidates = staticmethod(draft_tree.find_draft_candidates)
    merge_draft_shortlists = staticmethod(draft_tree.merge_draft_shortlists)
    add_draft_nodes = staticmethod(draft_tree.add_draft_nodes)
    move_accepted_kv = staticmethod(draft.move_accepted_kv)
    insert_prompt_ngrams = staticmethod(ngram.insert_prompt_ngrams)
    insert_accepted_ngrams = staticmethod(ngram.insert_accepted_ngrams)
    add_ngram_biases = staticmethod(ngram.add_ngram_biases)
    select_recorded_tokens = staticmethod(draft_features.select_recorded_tokens)
    store_draft_features = staticmethod(draft_features.store_draft_features)
    compute_draft_loss = staticmethod(draft.compute_draft_loss)
    quantize_rows = staticmethod(fp8.quantize_rows)
    dequantize_kv_pages = staticmethod(fp8.dequantize_kv_pages)
    run_linear = staticmethod(linear.run_linear)
    run_swiglu_linear = staticmethod(linear.run_swiglu_linear)


class BatchInvariantReferenceOps(ReferenceOps):
    """Ops whose result for a token does not depend on the other tokens of the step."""

    run_linear = staticmethod(batch_invariant.run_linear)
    run_swiglu_linear = staticmethod(batch_invariant.run_swiglu_linear)
    compute_logits = staticmethod(batch_invariant.compute_logits)
    run_fused_moe = staticmethod(batch_invariant.run_fused_moe)
    add_shared_expert_output = staticmethod(batch_invariant.add_shared_expert_output)
    apply_add_rms_norm = staticmethod(batch_invariant.apply_add_rms_norm)
    compute_qk_mean_squares = staticmethod(batch_invariant.compute_qk_mean_squares)
    compute_rope_cos_sin = staticmethod(batch_invariant.compute_rope_cos_sin)
    apply_rope_and_store_kv = staticmethod(batch_invariant.apply_rope_and_store_kv)
    store_latent_kv = staticmethod(batch_invariant.store_latent_kv)
    absorb_queries = staticmethod(batch_invariant.absorb_queries)
    expand_values = staticmethod(batch_invariant.expand_values)
    run_paged_attention = staticmethod(batch_invariant.run_paged_attention)
    compute_top_k_top_p_thresholds = staticmethod(batch_invariant.compute_top_k_top_p_thresholds)


class QuantizedReferenceOps(ReferenceOps):
    """Ops whose linear layers take FP8 inputs and weights."""

    run_linear = staticmethod(linear.run_fp8_linear)
    run_swiglu_linear = staticmethod(linear.run_fp8_swiglu_linear)
