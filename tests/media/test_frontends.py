"""Images and videos through the HTTP server and the command line."""

import base64

import pytest

from rollout.cli import file_formats
from rollout.cli.main import main
from tests.utils.assertions import get_responses
from tests.utils.cli import SMALL_ENGINE_FLAGS, read_json_lines, write_json_lines
from tests.utils.http_server import post_json, start_http_server
from tests.utils.vision_models import encode_png, encode_video, make_chat, make_image, make_video

IMAGE = make_image(0)
IMAGE_BASE64 = base64.b64encode(encode_png(IMAGE)).decode()
IMAGE_URL = f"data:image/png;base64,{IMAGE_BASE64}"
GREEDY = {"temperature": 0, "max_new_tokens": 5}


@pytest.fixture(scope="module")
def client(vision_engine):
    with start_http_server(vision_engine) as client:
        yield client


def test_generate_route_takes_text_or_ids_with_image_data(client, vision_engine):
    text = "<|vision_start|><|image_pad|><|vision_end|>?"
    token_ids = vision_engine.tokenize(text, image_data=IMAGE)
    expected = vision_engine.generate(token_ids, GREEDY)["output_ids"]
    result = post_json(
        client, "/generate", text=text, image_data=IMAGE_BASE64, sampling_params=GREEDY
    )
    assert result["output_ids"] == expected
    _, result = post_json(
        client,
        "/generate",
        input_ids=[[1], token_ids],
        image_data=[None, [IMAGE_URL]],
        sampling_params=GREEDY,
    )
    assert result["output_ids"] == expected


def test_openai_routes_take_content_parts(client, vision_engine):
    video = encode_video(make_video(0)[0], fps=2)
    video_url = f"data:video/x-matroska;base64,{base64.b64encode(video).decode()}"
    chat = make_chat("see", IMAGE)
    chat[0]["content"].append({"type": "video", "video": video})
    batch = vision_engine.rollout(chat, GREEDY)
    content = [
        {"type": "text", "text": "see"},
        {"type": "image_url", "image_url": {"url": IMAGE_URL, "detail": "auto"}},
        {"type": "video_url", "video_url": {"url": video_url}},
    ]
    messages = [{"role": "user", "content": content}]
    options = {"temperature": 0, "max_tokens": 5, "return_token_ids": True}
    response = post_json(client, "/v1/chat/completions", messages=messages, **options)
    assert response["prompt_token_ids"] == batch.prompt_ids[0].tolist()
    assert response["choices"][0]["token_ids"] == get_responses(batch)[0]
    assert (
        post_json(client, "/tokenize", messages=messages)["tokens"] == response["prompt_token_ids"]
    )

    content = [
        {"type": "input_text", "text": "see"},
        {"type": "input_image", "image_url": IMAGE_URL},
    ]
    items = [{"role": "user", "content": content}]
    response = post_json(client, "/v1/responses", input=items, temperature=0, max_output_tokens=5)
    expected = vision_engine.generate(make_chat("see", IMAGE), GREEDY)["text"]
    assert response["output"][0]["content"][0]["text"] == expected


def test_server_reads_no_path_by_default(client, tmp_path):
    path = tmp_path / "image.png"
    IMAGE.save(path)
    for part in (
        {"type": "image", "path": str(path)},
        {"type": "image_url", "image_url": {"url": path.as_uri()}},
    ):
        body = {"messages": [{"role": "user", "content": [part]}]}
        response = client.post("/v1/chat/completions", json=body)
        assert response.status_code == 400
        assert "allowed_local_media_path" in response.text


def test_generate_and_score_commands_read_an_image_column(
    vision_checkpoint, vision_engine, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(file_formats, "MAX_BATCH_BYTES", 1)
    images = [IMAGE, make_image(1)]
    images[1].save("second.png")
    records = [
        {"prompt": "what?", "images": [IMAGE_BASE64]},
        {"prompt": "what?", "images": "second.png"},
    ]
    write_json_lines(tmp_path / "in.jsonl", records)
    flags = ["--model-path", str(vision_checkpoint), *SMALL_ENGINE_FLAGS]
    flags += ["--image-key=images", "--allowed-local-media-path=."]
    generate_flags = ["--apply-chat-template", "--temperature=0", "--max-new-tokens=5"]
    assert main(["generate", "in.jsonl", "out.jsonl", *flags, *generate_flags]) == 0
    assert main(["generate", "in.jsonl", "other.jsonl", *flags, "--image-key=image"]) != 0
    assert main(["score", "out.jsonl", "scores.jsonl", *flags]) == 0

    batch = vision_engine.rollout([make_chat(image, "what?") for image in images], GREEDY)
    rows = read_json_lines(tmp_path / "scores.jsonl")
    assert [row["response_ids"] for row in rows] == get_responses(batch)
    for row, expected in zip(rows, vision_engine.score(batch).logprobs, strict=True):
        assert row["score_logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
