"""Tiny vision-language models with their processors, and transformers' logprobs for them."""

import copy
import io
import tempfile

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from tests.utils.hybrid_models import EXPERT_CONFIG, HYBRID_CONFIG
from tests.utils.models import CONFIG, TOKEN_STRINGS, VOCAB_SIZE

# The tokenizer fills the vocabulary, so only placeholders are excluded from sampling.
QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
IDEFICS_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
IMAGE_TOKEN_ID = len(TOKEN_STRINGS)
VIDEO_TOKEN_ID = IMAGE_TOKEN_ID + 1
PATCH_SIZE = 4
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}IMAGE"
    "{% elif part.type == 'video' %}VIDEO{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<|im_end|>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)

TEXT_CONFIG = {name: value for name, value in CONFIG.items() if name != "tie_word_embeddings"}
QWEN_IDS = {
    "image_token_id": IMAGE_TOKEN_ID,
    "video_token_id": VIDEO_TOKEN_ID,
    "vision_start_token_id": IMAGE_TOKEN_ID + 2,
    "vision_end_token_id": IMAGE_TOKEN_ID + 3,
}
QWEN_VISION = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "patch_size": PATCH_SIZE,
    "out_hidden_size": CONFIG["hidden_size"],
}
QWEN_TEXT = TEXT_CONFIG | {
    "head_dim": 32,
    # A small base rotates every channel pair enough to reveal a wrong axis.
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]},
}
QWEN3_VISION = QWEN_VISION | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
QWEN3_5_ROPE = {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
QWEN3_5_TEXT = (
    TEXT_CONFIG | HYBRID_CONFIG | {"rope_parameters": QWEN_TEXT["rope_parameters"] | QWEN3_5_ROPE}
)
QWEN3_5_VISION = QWEN_VISION | {"num_position_embeddings": 16}
IDEFICS_CONFIG = {
    "image_token_id": IMAGE_TOKEN_ID,
    "pad_token_id": None,
    "scale_factor": 2,
    "text_config": TEXT_CONFIG | {"model_type": "llama"},
    "vision_config": {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 16,
        "patch_size": PATCH_SIZE,
    },
}
VISION_CONFIGS = {
    "idefics3": IDEFICS_CONFIG,
    "smolvlm": IDEFICS_CONFIG,
    "qwen2_5_vl": QWEN_IDS
    | {
        "text_config": QWEN_TEXT,
        "vision_config": QWEN_VISION | {"window_size": 16, "fullatt_block_indexes": [1]},
    },
    "qwen3_vl": QWEN_IDS | {"text_config": QWEN_TEXT, "vision_config": QWEN3_VISION},
    "qwen3_5": QWEN_IDS | {"text_config": QWEN3_5_TEXT, "vision_config": QWEN3_5_VISION},
    "qwen3_5_moe": QWEN_IDS
    | {"text_config": QWEN3_5_TEXT | EXPERT_CONFIG, "vision_config": QWEN3_5_VISION},
    "qwen3_vl_moe": QWEN_IDS
    | {
        "text_config": QWEN_TEXT
        | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48},
        "vision_config": QWEN3_VISION,
    },
}


def make_tiny_vision_model(model_type="qwen3_vl", seed=0, **config):
    values = {"tie_word_embeddings": False} | copy.deepcopy(VISION_CONFIGS[model_type]) | config
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(model_type, **values))
    model.eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if weight.ndim >= 2:
            fan_in = weight[0].numel() if weight.ndim > 3 else weight.shape[-1]
            weight.normal_(0, 1.5 * fan_in**-0.5, generator=generator)
        else:
            weight.normal_(1 if "norm" in name or "ln_" in name else 0, 0.25, generator=generator)
        if name.endswith("A_log"):
            weight -= 4  # The recurrent state must remember an image.
    return model


def suppress_placeholders(model):
    """Make placeholders as unlikely as a trained model does, since only the engine masks them."""
    model.get_input_embeddings().weight[:, 0] = 20
    model.lm_head.weight[:, 0] = 0
    model.lm_head.weight[get_placeholder_ids(model), 0] = -5
    return model


def get_placeholder_ids(model):
    has_videos = model.config.model_type.startswith("qwen")
    return [IMAGE_TOKEN_ID, VIDEO_TOKEN_ID] if has_videos else [model.config.image_token_id]


def make_tiny_processor(model_type="qwen3_vl"):
    if model_type in ("idefics3", "smolvlm"):
        tile_tokens = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
        return transformers.Idefics3Processor(
            image_processor=_make_idefics_image_processor(),
            tokenizer=_make_tokenizer(IDEFICS_TOKENS + tile_tokens),
            image_seq_len=4,
            chat_template=CHAT_TEMPLATE.replace("IMAGE", "<image>"),
        )
    options = {"patch_size": PATCH_SIZE, "size": {"shortest_edge": 64, "longest_edge": 1 << 14}}
    processor_class = transformers.Qwen3VLProcessor
    video_processor_class = transformers.Qwen3VLVideoProcessor
    if model_type == "qwen2_5_vl":
        processor_class = transformers.Qwen2_5_VLProcessor
        video_processor_class = transformers.Qwen2VLVideoProcessor
    template = CHAT_TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    return processor_class(
        image_processor=transformers.Qwen2VLImageProcessor(**options),
        video_processor=video_processor_class(**options),
        tokenizer=_make_tokenizer(QWEN_TOKENS),
        chat_template=template.replace("VIDEO", "<|vision_start|><|video_pad|><|vision_end|>"),
    )


def _make_idefics_image_processor():
    """Return the backend that `AutoProcessor` selects, which is PIL before torchvision 0.27."""
    with tempfile.TemporaryDirectory() as directory:
        transformers.Idefics3ImageProcessor(
            size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
        ).save_pretrained(directory)
        return transformers.AutoImageProcessor.from_pretrained(directory)


def save_vision_checkpoint(model, directory):
    model.save_pretrained(directory)
    make_tiny_processor(model.config.model_type).save_pretrained(directory)
    return directory


def make_image(seed, width=40, height=24):
    return Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    )


def encode_png(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


def encode_video(frames, fps):
    """Return a lossless Matroska file."""
    av = pytest.importorskip("av")
    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as container:
        stream = container.add_stream("ffv1", rate=fps)
        _, stream.codec_context.height, stream.codec_context.width, _ = frames.shape
        stream.codec_context.pix_fmt = "bgr0"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


def make_video(seed, frame_count=4):
    """Return frames and their metadata."""
    frames = np.stack([make_image(seed + index, 24, 16) for index in range(frame_count)])
    indices = list(range(0, 10 * frame_count, 10))
    return frames, {"fps": 10.0, "total_num_frames": 10 * frame_count, "frames_indices": indices}


def make_chat(*contents):
    """Return one user message. Each content is a text, an image, or a video with its metadata."""
    parts = []
    for content in contents:
        part_type = {str: "text", tuple: "video"}.get(type(content), "image")
        parts.append({"type": part_type, part_type: content})
    return [{"role": "user", "content": parts}]


def process_chat(processor, chat):
    """Return the model's inputs for a chat of `make_chat`, without using the engine."""
    parts = [part for message in chat for part in message["content"] if isinstance(part, dict)]
    images = [part["image"] for part in parts if part["type"] == "image"]
    videos = [part["video"] for part in parts if part["type"] == "video"]
    arguments = {"images": [images]} if images else {}
    if videos:
        arguments["videos"] = [frames for frames, _ in videos]
        arguments["video_metadata"] = [copy.deepcopy(metadata) for _, metadata in videos]
        arguments["do_sample_frames"] = False
    text = processor.tokenizer.apply_chat_template(
        chat, chat_template=processor.chat_template, add_generation_prompt=True, tokenize=False
    )
    return processor(text=[text], return_tensors="pt", add_special_tokens=False, **arguments)


def compute_response_logits(model, inputs, response_ids):
    """Return the logits that predict each response token. The model computes its own positions."""
    response = torch.tensor([response_ids])
    inputs = dict(inputs)
    suffixes = {"input_ids": response, "attention_mask": 1, "mm_token_type_ids": 0}
    for name in suffixes.keys() & inputs.keys():
        suffix = torch.zeros_like(response) + suffixes[name]
        inputs[name] = torch.cat([inputs[name], suffix], dim=1)
    return model(**inputs).logits[0, -len(response_ids) - 1 : -1].float()


def compute_sampled_logprobs(model, logits, token_ids):
    """Return the logprobs of `token_ids` in the distribution without placeholders."""
    placeholder_ids = torch.tensor(get_placeholder_ids(model))
    logprobs = logits.index_fill(-1, placeholder_ids, -torch.inf).log_softmax(-1)
    return logprobs.gather(-1, torch.as_tensor(token_ids)[..., None])[..., 0]


def assert_matches_transformers(batch, model, chats, tolerance=1e-4):
    """Compare each row's prompt and logprobs. `batch.labels` must be indices into `chats`."""
    processor = make_tiny_processor(model.config.model_type)
    for row, label in enumerate(batch.labels):
        inputs = process_chat(processor, chats[label])
        prompt_ids = batch.prompt_ids[row][batch.prompt_mask[row]]
        assert prompt_ids.tolist() == inputs["input_ids"][0].tolist()
        response_ids = batch.response_ids[row][batch.response_mask[row]].tolist()
        logits = compute_response_logits(model, inputs, response_ids)
        torch.testing.assert_close(
            batch.logprobs[row][batch.response_mask[row]],
            compute_sampled_logprobs(model, logits, response_ids),
            atol=tolerance,
            rtol=0,
        )


def _make_tokenizer(media_tokens):
    """Byte-level, since transformers loads any tokenizer of Qwen3.5 as such."""
    byte_symbols = {" ": "Ġ", "\n": "Ċ"}
    vocab = {byte_symbols.get(token, token): index for index, token in enumerate(TOKEN_STRINGS)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    special_tokens = [*media_tokens, "<pad>", "<|im_end|>"]  # verl needs Qwen's end token
    unused_count = VOCAB_SIZE - len(vocab) - len(special_tokens)
    tokenizer.add_special_tokens(special_tokens + [f"<unused{n}>" for n in range(unused_count)])
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<|im_end|>"
    )
