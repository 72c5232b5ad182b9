"""A served model that reasons, calls a tool twice, and answers once it has the results."""

from contextlib import contextmanager

import openai
import torch
from tokenizers import AddedToken

from tests.utils.http_server import start_http_server
from tests.utils.models import (
    EOS,
    UNREACHABLE_LOGIT,
    VOCAB_SIZE,
    make_tiny_tokenizer,
    set_logits,
)

# The model sees only the last token, so a prompt ends with "?" after a user's message, and with
# "!" after a tool's. Each of these strings is one token, and occurs once.
CALL_TOKENS = [
    "<think>",
    "\nUse add.\n",
    "</think>",
    "\n\nAdding.\n",
    "<tool_call>",
    '\n{"name": "add", "arguments": {"a": 1,',
    ' "b": 2}}\n',
    "</tool_call>",
    "\n<tool_",
    'call>\n{"name": "add", "arguments": {"a": 3, "b": 4}}\n</tool_',
    "call>",
]
ANSWER_TOKENS = ["3 and", " 7."]
MISTRAL_TOKENS = ["[TOOL_CALLS]", "sum", "[ARGS]", '{"c": 5}']  # follow a prompt that ends with "#"
SPECIAL_TOKENS = ["[TOOL_CALLS]", "[ARGS]"]
CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}({{ call.function.arguments.a }}){% endfor %};{% endfor %}"
    "{% if add_generation_prompt %}{{ '!' if messages[-1].role == 'tool' else '?' }}{% endif %}"
)
FINAL_PROMPT = "[add]user:Hi;assistant:<think>Use add.</think>Adding.(1)(3);tool:3;tool:7;!"
ADD_FUNCTION = {
    "name": "add",
    "parameters": {"type": "object", "properties": {"a": {"type": "integer"}}},
}


def make_tool_tokenizer():
    tokenizer = make_tiny_tokenizer()
    for token in [*CALL_TOKENS, *ANSWER_TOKENS, *MISTRAL_TOKENS]:
        tokenizer.add_tokens(AddedToken(token, special=token in SPECIAL_TOKENS))
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def load_scripted_replies(engine):
    table = torch.full((VOCAB_SIZE, VOCAB_SIZE), UNREACHABLE_LOGIT)
    for tokens in (["?", *CALL_TOKENS], ["!", *ANSWER_TOKENS], ["#", *MISTRAL_TOKENS]):
        token_ids = engine.tokenizer.convert_tokens_to_ids(tokens)
        table[token_ids, [*token_ids[1:], EOS]] = 0
    set_logits(engine, table)


@contextmanager
def start_openai_client(engine, chat_template=CHAT_TEMPLATE, **config_values):
    """Serve `engine`, and yield an official client that validates responses against its types."""
    with (
        start_http_server(engine, chat_template=chat_template, **config_values) as http,
        openai.OpenAI(
            base_url=str(http.base_url.join("/v1")),
            api_key="unused",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
            _strict_response_validation=True,
        ) as client,
    ):
        yield client
