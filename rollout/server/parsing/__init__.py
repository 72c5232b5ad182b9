"""Parsing of reasoning and tool calls from the text of a chat reply."""
