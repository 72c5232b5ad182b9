"""Requests and samples cross the process boundary with all their fields."""

import dataclasses

import numpy as np

from rollout.engine.request import OutputOptions, Request, Sample, SamplingParams
from rollout.executor.rpc import RpcRequest, SubmitSamples
from rollout.executor.serialization import decode_message, encode_message


def test_submitted_samples_keep_every_field_and_send_a_shared_prompt_once():
    prompt = np.array([1, 2, 3], np.int32)
    request = Request(
        request_id=0,
        prompt_token_ids=prompt,
        sampling_params=SamplingParams(top_k=5),
        output_options=OutputOptions(return_entropy=True),
        seed=-1,
        max_length=300,
        stop_token_ids=(7,),
    )
    partial_sample = Sample(
        request=dataclasses.replace(request, request_id=1, seed=2),
        token_ids=np.array([1, 2, 3, 4], np.int32),
        logprobs=np.array([-0.5], np.float32),
        version_spans=(("step 3", 1),),
        routed_experts=np.ones((3, 2, 2), np.uint8),
        is_prefilled=True,
        preemption_count=2,
    )
    samples = [
        Sample(request=request, token_ids=prompt),
        partial_sample,
        Sample(
            request=dataclasses.replace(request, request_id=2, cache_salt="a"), token_ids=prompt
        ),
    ]
    command = decode_message(encode_message(SubmitSamples.from_samples(samples)), RpcRequest)
    assert [len(group.members) for group in command.groups] == [2, 1]
    np.testing.assert_equal(
        [dataclasses.asdict(sample) for sample in command.to_samples()],
        [dataclasses.asdict(sample) for sample in samples],
    )
