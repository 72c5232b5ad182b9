"""Media on /inference/v1/generate, as verifiers and SkyRL send them."""

import base64

import msgspec
import pytest
import torch

from tests.utils.http_server import post_json, start_http_server
from tests.utils.vision_models import encode_png, encode_video, make_image, make_video

PATH = "/inference/v1/generate"
IMAGES = [make_image(0), make_image(1, width=24, height=56)]
IMAGE_TEXT = "<|vision_start|><|image_pad|><|vision_end|>"
VIDEO_TEXT = "<|vision_start|><|video_pad|><|vision_end|>"
GREEDY = {"temperature": 0, "max_tokens": 5, "logprobs": 0}


@pytest.fixture(scope="module")
def client(vision_engine):
    with start_http_server(vision_engine) as client:
        yield client


def make_data_url(data):
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def render_images(client, images):
    urls = [make_data_url(encode_png(image)) for image in images]
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    body = {"messages": [{"role": "user", "content": content}]}
    return post_json(client, "/v1/chat/completions/render", **body) | {"sampling_params": GREEDY}


def assert_matches_engine(response, engine, prompt_ids):
    params = {"temperature": 0, "max_new_tokens": 5}
    expected = engine.generate(prompt_ids, params, return_logprob=True, logprobs="policy")
    (choice,) = response["choices"]
    assert choice["token_ids"] == expected["output_ids"]
    logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    expected_logprobs = [entry[0] for entry in expected["meta_info"]["output_token_logprobs"]]
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-5)


def test_content_parts_expand_their_placeholders(client, vision_engine):
    video = encode_video(make_video(0)[0], fps=2)
    text = f"a{IMAGE_TEXT}b{VIDEO_TEXT}c"
    response = post_json(
        client,
        PATH,
        token_ids=vision_engine.tokenizer.encode(text),
        content_parts=[
            {"type": "image_url", "url": make_data_url(encode_png(IMAGES[0]))},
            {"type": "video_url", "url": make_data_url(video)},
        ],
        sampling_params=GREEDY,
        return_token_ids=True,
    )
    prompt_ids = vision_engine.tokenize(text, image_data=IMAGES[0], video_data=video)
    assert response["prompt_token_ids"] == prompt_ids
    assert_matches_engine(response, vision_engine, prompt_ids)

    text_ids = list(prompt_ids)
    for modality in ("video", "image"):
        (entry,) = response["mm_placeholders"][modality]
        del text_ids[entry["offset"] : entry["offset"] + entry["length"]]
    assert text_ids == vision_engine.tokenizer.encode("a<|vision_start|><|vision_end|>bc")


def test_rendered_features_give_the_samples_of_their_images(client, vision_engine):
    # The second request has the first one's ids and `mm_hashes`, but other pixels.
    mm_hashes = render_images(client, IMAGES)["features"]["mm_hashes"]
    for images in (IMAGES, [make_image(2), IMAGES[1]]):
        body = render_images(client, images)
        body["features"]["mm_hashes"] = mm_hashes
        prompt_ids = vision_engine.tokenize(body["token_ids"], image_data=images)
        assert_matches_engine(post_json(client, PATH, **body), vision_engine, prompt_ids)


def test_rendered_features_are_limited_by_the_body_size(client, vision_engine):
    (encoded_image,) = render_images(client, IMAGES[:1])["features"]["kwargs_data"]["image"]
    with start_http_server(vision_engine, max_body_bytes=len(encoded_image)) as limited_client:
        render_images(limited_client, IMAGES[:1])
        with pytest.raises(AssertionError, match=r"`features` need .* --max-body-bytes"):
            render_images(limited_client, IMAGES[:1] * 2)


def encode_tensor(tensor, extension_code=3):
    dtype_name = str(tensor.dtype).removeprefix("torch.")
    data = msgspec.msgpack.Ext(extension_code, tensor.numpy().tobytes())
    return {"data": (dtype_name, list(tensor.shape), data), "field": ("batched", {})}


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"image_grid_thw": encode_tensor(torch.tensor([1, 3, 2]))}, "multiples of 2"),
        ({"image_grid_thw": encode_tensor(torch.tensor([1, 2]))}, "length 3"),
        ({"pixel_values": encode_tensor(torch.zeros(4, 4))}, "pixel_values must have shape"),
        ({"pixel_values": encode_tensor(torch.zeros(4), extension_code=1)}, "raw bytes"),
        ({"image_embeds": encode_tensor(torch.zeros(4))}, "image_embeds"),
    ],
)
def test_invalid_image_is_rejected_by_name(client, arguments, expected_message):
    body = render_images(client, IMAGES[:1])
    encoded_images = body["features"]["kwargs_data"]["image"]
    image = msgspec.msgpack.decode(base64.b64decode(encoded_images[0])) | arguments
    encoded_images[0] = base64.b64encode(msgspec.msgpack.encode(image)).decode()
    response = client.post(PATH, json=body)
    assert response.status_code == 400
    assert expected_message in response.json()["message"]


def test_unsupported_media_are_rejected_by_name(client, tmp_path):
    body = render_images(client, IMAGES)
    body["features"]["mm_placeholders"]["image"].reverse()
    assert "mm_placeholders" in client.post(PATH, json=body).json()["message"]

    parts = [{"type": "image_url", "url": (tmp_path / "image.png").as_uri()}] * len(IMAGES)
    response = client.post(PATH, json=body | {"features": None, "content_parts": parts})
    assert "allowed_local_media_path" in response.json()["message"]

    video_url = make_data_url(encode_video(make_video(0)[0], fps=2))
    messages = [{"role": "user", "content": [{"type": "video_url", "video_url": video_url}]}]
    response = client.post("/v1/chat/completions/render", json={"messages": messages})
    assert "content_parts" in response.json()["message"]
