"""The delimiters with which models mark their reasoning."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ReasoningFormat:
    """Reasoning precedes the content. Later occurrences of its delimiters are ordinary text."""

    start_delimiter: str
    end_delimiter: str
    is_start_optional: bool = False  # if true, a reply is reasoning until `end_delimiter`

    def starts_in_reasoning(self, prefix: str) -> bool:
        """Whether a reply is reasoning from its first character, if it continues `prefix`."""
        start_index = prefix.rfind(self.start_delimiter)
        end_index = prefix.rfind(self.end_delimiter)
        if start_index < 0 and end_index < 0:
            return self.is_start_optional
        return start_index > end_index

    def get_trailing_delimiter(self, text: str) -> str:
        """Return the delimiter that ends `text`, ignoring whitespace, or an empty string."""
        for delimiter in (self.start_delimiter, self.end_delimiter):
            if text.rstrip().endswith(delimiter):
                return delimiter
        return ""


THINK_TAGS = ReasoningFormat(start_delimiter="<think>", end_delimiter="</think>")
DEEPSEEK_R1 = ReasoningFormat(
    start_delimiter="<think>", end_delimiter="</think>", is_start_optional=True
)
MISTRAL = ReasoningFormat(start_delimiter="[THINK]", end_delimiter="[/THINK]")

# The values of --reasoning-parser. Except for "smollm3", they are vLLM's or SGLang's names.
REASONING_FORMATS = {
    "deepseek_r1": DEEPSEEK_R1,
    "deepseek-r1": DEEPSEEK_R1,
    "glm45": THINK_TAGS,
    "glm47": THINK_TAGS,
    "mistral": MISTRAL,
    "qwen3": THINK_TAGS,
    "smollm3": THINK_TAGS,
}


def detect_reasoning_format(chat_template: str) -> ReasoningFormat | None:
    """Return the format whose delimiters `chat_template` contains, if there is one."""
    for reasoning_format in (THINK_TAGS, MISTRAL):
        delimiters = (reasoning_format.start_delimiter, reasoning_format.end_delimiter)
        if any(delimiter in chat_template for delimiter in delimiters):
            return reasoning_format
    return None
