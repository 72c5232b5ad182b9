"""Sampling parameters and result accessors for the tests of `generate`."""

SEEDED_SAMPLING = {"max_new_tokens": 12, "ignore_eos": True, "sampling_seed": 5}
LONG_SAMPLING = {"max_new_tokens": 400, "ignore_eos": True}


def get_finish_types(results):
    return [result["meta_info"]["finish_reason"]["type"] for result in results]
