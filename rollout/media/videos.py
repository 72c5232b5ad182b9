"""Checks, hashes and decodes one video: an encoded file, or frames that were already sampled."""

import hashlib
import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from msgspec import Meta
from PIL import Image
from torch import Tensor

from rollout.arguments import convert_to_list
from rollout.engine.validation import parse_struct
from rollout.media.images import MAX_IMAGE_PIXELS, ImageSource, check_image_size, check_pixel_scale

MAX_FRAME_COUNT = 768  # after sampling
MAX_VIDEO_PIXELS = 1 << 30  # in all sampled frames
MAX_FILE_FRAME_COUNT = 1 << 15  # Sampling decodes all of a file's frames.
MAX_FILE_PIXELS = 1 << 35  # in all of a file's frames
SAMPLED_FPS = 2
MIN_SAMPLED_FRAME_COUNT = 4
# FFmpeg's other formats include playlists, which make it open the files and URLs that they list.
CONTAINER_FORMATS = "mov,mp4,matroska,webm,avi,gif"


class VideoMetadata(msgspec.Struct, kw_only=True):
    """The fields of transformers' `VideoMetadata` that timestamps depend on."""

    total_num_frames: Annotated[float, Meta(ge=1, le=1e7)] | None = None
    fps: Annotated[float, Meta(ge=1e-3, le=1e4)] | None = None
    frames_indices: list[Annotated[int, Meta(ge=0, le=10**7)]] | None = None


class VideoFrames:
    """Frames that the caller has sampled, and that are never sampled again."""

    def __init__(self, frames: Any, metadata: Any, read_source: Callable[[Any], Any]) -> None:
        is_array = isinstance(frames, np.ndarray | Tensor) and frames.ndim > 0
        if not is_array and not isinstance(frames, list | tuple):
            raise ValueError(
                "expected a list or an array of frames, a file's bytes, base64, a path or a URL, "
                f"not {type(frames).__name__}"
            )
        _check_video_size(len(frames), pixel_count=0)
        self._frames = [ImageSource(read_source(frame)) for frame in frames]
        _check_video_size(len(frames), sum(frame.pixel_count for frame in self._frames))
        fields = {name: convert_to_list(value) for name, value in dict(metadata).items()}
        self._metadata = parse_struct(fields, VideoMetadata, "its metadata")
        if self._metadata.frames_indices is None:
            self._metadata.frames_indices = list(range(len(frames)))
        if self._metadata.total_num_frames is None:
            self._metadata.total_num_frames = max(self._metadata.frames_indices, default=0) + 1

    def compute_hash(self) -> bytes:
        frame_hashes = b"".join(frame.compute_hash() for frame in self._frames)
        return hashlib.sha256(frame_hashes + msgspec.json.encode(self._metadata)).digest()

    def get_processor_arguments(self) -> dict[str, Any]:
        frames = [_convert_to_tensor(frame.decode_pixels()) for frame in self._frames]
        if len({frame.shape for frame in frames}) > 1:
            raise ValueError("its frames have different sizes")
        check_pixel_scale(frames)
        return _make_processor_arguments(frames, self._metadata)


class VideoFile:
    """An encoded video, sampled at `SAMPLED_FPS`. Creating it reads packets but decodes none."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        with _open_stream(data) as (container, stream):
            self._width = stream.codec_context.width
            self._height = stream.codec_context.height
            check_image_size(self._width, self._height)
            fps = float(stream.average_rate or stream.guessed_rate)
            total_count = sum(
                1 for packet in container.demux(stream) if packet.size and not packet.is_discard
            )
        if total_count > MAX_FILE_FRAME_COUNT:
            raise ValueError(
                f"its file has {total_count:,} frames, but the limit is {MAX_FILE_FRAME_COUNT:,}"
            )
        file_pixel_count = total_count * self._width * self._height
        if file_pixel_count > MAX_FILE_PIXELS:
            raise ValueError(
                f"its file has {file_pixel_count:,} pixels, but the limit is {MAX_FILE_PIXELS:,}"
            )
        count = min(max(int(total_count / fps * SAMPLED_FPS), MIN_SAMPLED_FRAME_COUNT), total_count)
        _check_video_size(count, count * self._width * self._height)
        self._indices = np.linspace(0, total_count - 1, count).round().astype(int).tolist()
        fields = {"total_num_frames": total_count, "fps": fps, "frames_indices": self._indices}
        self._metadata = parse_struct(fields, VideoMetadata, "its metadata")

    def compute_hash(self) -> bytes:
        return hashlib.sha256(self._data).digest()

    def get_processor_arguments(self) -> dict[str, Any]:
        indices = set(self._indices)
        frames = []
        with _open_stream(self._data) as (container, stream):
            for index, frame in enumerate(container.decode(stream)):
                if index in indices:
                    array = frame.to_ndarray(format="rgb24", width=self._width, height=self._height)
                    frames.append(torch.from_numpy(array).permute(2, 0, 1))
        if len(frames) != len(indices):
            raise ValueError("the file is damaged: some of its frames cannot be decoded")
        return _make_processor_arguments(frames, self._metadata)


@contextmanager
def _open_stream(data: bytes) -> Iterator[tuple[Any, Any]]:
    """Yield a container and its first video stream."""
    import av  # Frames in memory do not need it.

    # `max_pixels` also applies to a stream whose frames are larger than its header says.
    decoder_options: dict[str, Any] = {"max_pixels": str(MAX_IMAGE_PIXELS)}
    options = {"format_whitelist": CONTAINER_FORMATS}
    try:
        with av.open(
            io.BytesIO(data), mode="r", options=decoder_options, container_options=options
        ) as container:
            stream = container.streams.video[0]
            stream.codec_context.options = decoder_options
            yield container, stream
    except (av.FFmpegError, AttributeError, IndexError, TypeError) as error:
        raise ValueError(
            f"the file is damaged, or not a video in one of {CONTAINER_FORMATS}: {error}"
        ) from None


def _check_video_size(frame_count: int, pixel_count: int) -> None:
    if not 0 < frame_count <= MAX_FRAME_COUNT:
        raise ValueError(f"it has {frame_count:,} frames, but must have 1 to {MAX_FRAME_COUNT}")
    if pixel_count > MAX_VIDEO_PIXELS:
        raise ValueError(
            f"its frames have {pixel_count:,} pixels, but the limit is {MAX_VIDEO_PIXELS:,}"
        )


def _convert_to_tensor(frame: Image.Image | Tensor) -> Tensor:
    if isinstance(frame, Tensor):
        return frame
    return torch.from_numpy(np.array(frame.convert("RGB"))).permute(2, 0, 1)


def _make_processor_arguments(frames: list[Tensor], metadata: VideoMetadata) -> dict[str, Any]:
    return {
        "videos": [torch.stack(frames)],
        "video_metadata": [msgspec.to_builtins(metadata)],
        "do_sample_frames": False,
    }
