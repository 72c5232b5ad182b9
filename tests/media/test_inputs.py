"""The forms in which prompts give their media, and the inputs that are rejected."""

import base64
import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
from PIL import Image

from rollout.engine.request import OutputOptions, Request, Sample, SamplingParams
from rollout.executor.rpc import SubmitSamples
from rollout.executor.serialization import decode_message, encode_message
from rollout.media import images, videos
from tests.utils.vision_models import (
    IMAGE_TOKEN_ID,
    VIDEO_TOKEN_ID,
    encode_png,
    encode_video,
    make_chat,
    make_image,
    make_tiny_processor,
    make_video,
    process_chat,
)

SAMPLING = {"max_new_tokens": 3, "sampling_seed": 0, "ignore_eos": True}
IMAGE = make_image(0)
PNG = encode_png(IMAGE)
PNG_BASE64 = base64.b64encode(PNG).decode()
IMAGE_PROMPT = "<|vision_start|><|image_pad|><|vision_end|>?"
VIDEO_PROMPT = "<|vision_start|><|video_pad|><|vision_end|>?"


def get_logprobs(engine, prompt, **media):
    return engine.rollout([prompt], SAMPLING, **media).logprobs


def assert_same_logprobs(logprobs, expected):
    torch.testing.assert_close(logprobs, expected, atol=1e-5, rtol=0)


@pytest.fixture(scope="module")
def image_server():
    """Serves `PNG` on the loopback interface, and redirects /redirect to it."""
    requested_paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            self.send_response(302 if self.path == "/redirect" else 200)
            self.send_header("Location", "/image.png")
            self.end_headers()
            self.wfile.write(PNG)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requested_paths
        server.shutdown()


def test_all_forms_of_an_image_give_the_same_logprobs(vision_engine, tmp_path):
    path = tmp_path / "image.png"
    path.write_bytes(PNG)
    expected = get_logprobs(vision_engine, IMAGE_PROMPT, image_data=[IMAGE])
    sources = [
        np.asarray(IMAGE),
        torch.tensor(np.asarray(IMAGE)).permute(2, 0, 1),
        PNG,
        np.asarray(IMAGE, np.float32),
        PNG_BASE64,
        base64.encodebytes(PNG).decode(),
        f"data:image/png;base64,{PNG_BASE64}",
        {"bytes": PNG, "path": None},
        path,
    ]
    batch = vision_engine.rollout([IMAGE_PROMPT] * len(sources), SAMPLING, image_data=sources)
    assert_same_logprobs(batch.logprobs, expected.expand(len(sources), -1))


def test_lazily_loaded_images_in_chats_are_never_compared(vision_engine, monkeypatch):
    sources = [make_image(seed) for seed in range(4)]
    expected = vision_engine.rollout(list(map(make_chat, sources)), SAMPLING).logprobs
    chats = [make_chat(Image.open(io.BytesIO(encode_png(image)))) for image in sources]
    monkeypatch.setattr(Image.Image, "__eq__", lambda *_: pytest.fail("this loads an image"))
    assert_same_logprobs(vision_engine.rollout(chats, SAMPLING).logprobs, expected)


def test_palette_images_with_equal_indices_differ(vision_engine):
    palette_images = [IMAGE.convert("P"), IMAGE.convert("P")]
    palette_images[1].putpalette(palette_images[0].getpalette()[::-1])
    batch = vision_engine.rollout([IMAGE_PROMPT] * 2, SAMPLING, image_data=palette_images)
    assert not torch.allclose(*batch.logprobs, atol=1e-3)


def test_expanded_collapsed_and_mixed_placeholders_give_the_same_prompt(vision_engine):
    video = make_video(0)
    chat = make_chat(IMAGE, "a", video, make_image(1))
    expanded_ids = process_chat(make_tiny_processor(), chat)["input_ids"][0].numpy()
    is_repeat = np.isin(expanded_ids, [IMAGE_TOKEN_ID, VIDEO_TOKEN_ID])
    is_repeat &= expanded_ids == np.roll(expanded_ids, 1)
    is_in_last_image = (
        np.arange(len(is_repeat)) > np.flatnonzero(expanded_ids == VIDEO_TOKEN_ID)[-1]
    )
    for is_removed in (np.zeros_like(is_repeat), is_repeat, is_repeat & is_in_last_image):
        token_ids = vision_engine.tokenize(
            expanded_ids[~is_removed], image_data=[IMAGE, make_image(1)], video_data=video
        )
        assert token_ids == expanded_ids.tolist()
        assert_same_logprobs(
            get_logprobs(vision_engine, token_ids), get_logprobs(vision_engine, chat)
        )


def test_message_to_workers_has_each_image_once(vision_engine):
    samples = []
    for request_id, image in enumerate([IMAGE, make_image(1), IMAGE.copy()]):
        prompt = vision_engine.tokenize(IMAGE_PROMPT, image_data=image)
        request = Request(
            request_id=request_id,
            prompt_token_ids=np.array(prompt, np.int32),
            sampling_params=SamplingParams(),
            output_options=OutputOptions(),
            seed=0,
            max_length=64,
            stop_token_ids=(),
            media=prompt.media,
        )
        samples.append(Sample(request=request, token_ids=request.prompt_token_ids))
    message = encode_message(SubmitSamples.from_samples(samples))
    items = [sample.request.media.items[0] for sample in samples]
    assert len(message) < 2.5 * items[0].byte_count
    for sample, item in zip(
        decode_message(message, SubmitSamples).to_samples(), items, strict=True
    ):
        torch.testing.assert_close(sample.request.media.items[0].tensors, item.tensors)


def test_video_file_is_sampled_at_two_frames_a_second(vision_engine):
    frames, _ = make_video(0, frame_count=12)
    indices = [0, 2, 4, 7, 9, 11]
    metadata = {"fps": 4, "total_num_frames": 12, "frames_indices": indices}
    assert_same_logprobs(
        get_logprobs(vision_engine, VIDEO_PROMPT, video_data=[encode_video(frames, fps=4)]),
        get_logprobs(vision_engine, VIDEO_PROMPT, video_data=[(frames[indices], metadata)]),
    )


@pytest.mark.parametrize(
    ("prompt", "media", "message"),
    [
        ([{"role": "user", "content": [{"image": IMAGE, "max_pixels": 64}]}], {}, "max_pixels"),
        (IMAGE_PROMPT, {}, "1 placeholders .* 0 tokens"),
        ("text", {"image_data": IMAGE}, "0 image placeholders .* for 1 images"),
        (IMAGE_PROMPT * 2, {"image_data": IMAGE}, "2 image placeholders .* for 1 images"),
        ([IMAGE_TOKEN_ID] * 14 + [0], {"image_data": IMAGE}, "runs of 15 in total"),
        ([0, IMAGE_TOKEN_ID], {"image_data": IMAGE}, "must not end with"),
        ([VIDEO_TOKEN_ID, 0], {"video_data": make_video(0)}, "as the chat template writes"),
        (IMAGE_PROMPT * 40, {"image_data": [IMAGE] * 40}, "context length"),
        (IMAGE_PROMPT, {"image_data": PNG[:100]}, "image 0: the file is damaged"),
        (IMAGE_PROMPT, {"image_data": b"not an image"}, "image 0: the file is damaged"),
        (IMAGE_PROMPT, {"image_data": "data:image/png;base64,@"}, "not valid base64"),
        (IMAGE_PROMPT, {"image_data": 3}, "not int"),
        (IMAGE_PROMPT, {"image_data": np.zeros((4, 4))}, "shape"),
        (IMAGE_PROMPT, {"image_data": np.full((3, 8, 8), np.nan)}, "NaN"),
        (IMAGE_PROMPT, {"image_data": np.asarray(IMAGE) / 255}, "expected 0 to 255"),
        (VIDEO_PROMPT, {"video_data": make_video(0)[0] / 255}, "expected 0 to 255"),
        (IMAGE_PROMPT, {"image_data": Image.new("RGB", (1000, 1))}, "processor failed"),
        (IMAGE_PROMPT, {"image_data": "image.png"}, "allowed_local_media_path"),
        (VIDEO_PROMPT, {"video_data": b"not a video"}, "video 0: the file is damaged"),
        (VIDEO_PROMPT, {"video_data": [[IMAGE] * 769]}, "769 frames"),
        (VIDEO_PROMPT, {"video_data": [[IMAGE, make_image(0, 8, 8)]]}, "different sizes"),
        (VIDEO_PROMPT, {"video_data": ([IMAGE] * 2, {"fps": 0})}, "fps"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_invalid_media_raise_an_error_that_names_the_prompt(vision_engine, prompt, media, message):
    arguments = {name: [None, value] for name, value in media.items()}
    with pytest.raises(ValueError, match=rf"prompts\[1\]: .*{message}"):
        vision_engine.rollout(["text", prompt], **arguments)


def test_size_limits_apply_before_decoding(vision_engine, monkeypatch):
    monkeypatch.setattr(images, "MAX_IMAGE_PIXELS", 900)
    with pytest.raises(ValueError, match="its size is 40 x 24"):
        vision_engine.rollout(IMAGE_PROMPT, image_data=PNG[:100])
    monkeypatch.setattr(videos, "MAX_VIDEO_PIXELS", 1000)
    monkeypatch.delattr(videos.VideoFile, "get_processor_arguments")
    with pytest.raises(ValueError, match="its frames have 1,536 pixels"):
        vision_engine.rollout(VIDEO_PROMPT, video_data=encode_video(make_video(0)[0], fps=2))
    monkeypatch.setattr(videos, "MAX_FILE_PIXELS", 1000)
    with pytest.raises(ValueError, match="its file has 1,536 pixels"):
        vision_engine.rollout(VIDEO_PROMPT, video_data=encode_video(make_video(0)[0], fps=2))


def test_text_model_rejects_media(engine, vision_engine):
    for prompt in (make_chat(IMAGE), vision_engine.tokenize(make_chat(IMAGE))):
        with pytest.raises(ValueError, match="takes only text"):
            engine.rollout(prompt)


def test_strings_name_only_allowed_files_and_hosts(
    make_engine, vision_checkpoint, vision_engine, image_server, tmp_path
):
    url, requested_paths = image_server
    directory = tmp_path / "allowed"
    directory.mkdir()
    for path in (directory / "image.png", tmp_path / "outside.png"):
        path.write_bytes(PNG)
    (directory / "link.png").symlink_to(tmp_path / "outside.png")
    with pytest.raises(ValueError, match="allowed_media_domains"):
        vision_engine.rollout(IMAGE_PROMPT, image_data=f"{url}/image.png")
    assert requested_paths == []

    engine = make_engine(
        vision_checkpoint, allowed_local_media_path=directory, allowed_media_domains=["127.0.0.1"]
    )
    expected = get_logprobs(engine, IMAGE_PROMPT, image_data=IMAGE)
    for source in ("image.png", (directory / "image.png").as_uri(), f"{url}/image.png"):
        assert_same_logprobs(get_logprobs(engine, IMAGE_PROMPT, image_data=source), expected)
    for source in ("../outside.png", "link.png", str(tmp_path / "outside.png")):
        with pytest.raises(ValueError, match="outside allowed_local_media_path"):
            engine.rollout(IMAGE_PROMPT, image_data=source)
    with pytest.raises(ValueError, match="HTTP Error 302"):
        engine.rollout(IMAGE_PROMPT, image_data=f"{url}/redirect")
    assert requested_paths == ["/image.png", "/redirect"]
