"""Tiny TRL trainers, and assertions on their rollouts."""

import copy

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen3_chat_template

from tests.utils.models import EOS, make_tiny_model, make_tiny_tokenizer

GROUP_SIZE = 4
STEP_COUNT = 2
ENGINE_OPTIONS = {"max_total_tokens": 4096, "max_running_requests": 16}
TRAINING_SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "max_steps": STEP_COUNT,
    "learning_rate": 0.01,
    "per_device_train_batch_size": 2 * GROUP_SIZE,
    "max_completion_length": 24,
    "temperature": 1.3,
    "gradient_checkpointing": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
}


def compute_uppercase_fraction(completion_ids, **_):
    """The reward function: the fraction of token ids in an arbitrary range."""
    return [
        sum(65 <= token_id < 91 for token_id in token_ids) / len(token_ids)
        for token_ids in completion_ids
    ]


class RecordingGRPOTrainer(GRPOTrainer):
    """Keeps its initial model and every batch that it generates."""

    def __init__(self, model, *args, **kwargs):
        self.initial_model = copy.deepcopy(model)
        self.batches = []
        super().__init__(model, *args, **kwargs)

    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        self.batches.append(batch)
        return batch


def make_model(tokenizer, seed=0):
    """A model that is in no checkpoint. Only its generation config lists the EOS token id 0."""
    model = make_tiny_model(
        seed=seed, vocab_size=len(tokenizer), max_position_embeddings=1024, tie_word_embeddings=True
    )
    model.generation_config.eos_token_id = [EOS, 0]
    return model.requires_grad_(True)


def make_dataset():
    prompts = [[{"role": "user", "content": "Say " + "ab" * count}] for count in range(16)]
    return Dataset.from_dict({"prompt": prompts})


def make_grpo_trainer(output_directory, trainer_options=None, **settings):
    trainer_options = {"processing_class": make_tiny_tokenizer()} | (trainer_options or {})
    settings = TRAINING_SETTINGS | {"num_generations": GROUP_SIZE} | settings
    return RecordingGRPOTrainer(
        make_model(trainer_options["processing_class"]),
        compute_uppercase_fraction,
        GRPOConfig(str(output_directory), **settings),
        make_dataset(),
        **trainer_options,
    )


def make_tool_trainer(output_directory, **settings):
    """A GRPO trainer whose random model sometimes calls a tool."""

    def look_around() -> str:
        """Describe the surroundings."""
        return "a wall"

    # Each variant of the call is a single token, so random sampling produces some.
    call = '<tool_call>\n{"name": "look_around", "arguments": {}}\n</tool_call>'
    call_tokens = [call.replace("{}", "{" + " " * space_count + "}") for space_count in range(8)]
    template_tokens = ["<|im_start|>", "<tool_response>", "</tool_response>", "assistant"]
    tokenizer = make_tiny_tokenizer()
    tokenizer.add_tokens(call_tokens + template_tokens)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    tokenizer.chat_template = qwen3_chat_template
    return make_grpo_trainer(
        output_directory,
        {"tools": [look_around], "processing_class": tokenizer},
        max_completion_length=64,
        max_tool_calling_iterations=2,
        temperature=3,
        **settings,
    )


def assert_rollouts_match_trainer(trainer):
    """Check the rollouts of a `RecordingGRPOTrainer` that has finished training."""
    assert len(trainer.batches) == STEP_COUNT
    for metrics in trainer.state.log_history[:STEP_COUNT]:
        assert metrics["sampling/sampling_logp_difference/max"] < 1e-3
        assert metrics["sampling/importance_sampling_ratio/min"] > 0.99
        assert metrics["sampling/importance_sampling_ratio/max"] < 1.01
    for batch in trainer.batches:
        completions = trainer.accelerator.gather_for_metrics(
            batch["completion_ids"].tolist(), use_gather_object=True
        )
        assert len(set(map(tuple, completions))) == len(completions)

    # The update must be large enough that an engine with stale weights would have failed above.
    last_batch = trainer.batches[-1]
    stale_logprobs = compute_logprobs(trainer.initial_model, last_batch, trainer.temperature)
    differences = (stale_logprobs - last_batch["sampling_per_token_logps"]).abs()
    is_generated = last_batch["completion_mask"] * last_batch.get("tool_mask", 1)
    assert differences[is_generated.bool()].mean() > 0.05


@torch.no_grad()
def compute_logprobs(model, batch, temperature):
    """Return the completions' logprobs, normalized over the batch's sampling mask if it has one."""
    input_ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)
    attention_mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1)
    prompt_length = batch["prompt_ids"].shape[1]
    logits = model(input_ids, attention_mask).logits[:, prompt_length - 1 : -1] / temperature
    if "sampling_mask" in batch:
        token_ids = torch.arange(logits.shape[-1])
        is_allowed = (batch["sampling_mask"][..., None] == token_ids).any(dim=-2)
        logits = logits.masked_fill(~is_allowed, -torch.inf)
    return logits.log_softmax(-1).gather(2, batch["completion_ids"][..., None])[..., 0]
