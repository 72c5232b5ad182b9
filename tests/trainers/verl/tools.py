"""A tool and a tool parser for verl's multi-turn agent loop."""

from verl.experimental.agent_loop.tool_parser import FunctionCall, ToolParser
from verl.tools.function_tool import function_tool


@function_tool
def ping() -> str:
    """Reply."""
    return "pong"


@ToolParser.register("always")
class AlwaysCallParser(ToolParser):
    """Parses every turn as a call of `ping`, since a random model writes no valid calls."""

    async def extract_tool_calls(self, responses_ids, tools=None):
        return self.tokenizer.decode(responses_ids), [FunctionCall(name="ping", arguments="{}")]
