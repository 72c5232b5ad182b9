"""Prepares chats outside the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from rollout.media_prompt import has_media_parts

MEDIA_THREAD_COUNT = 8

Result = TypeVar("Result")


class ChatThreads:
    """Chats with media get their own threads, since downloading and decoding can take seconds.

    Text requests and the access checks of control routes use the event loop's default executor.
    """

    def __init__(self) -> None:
        self._media_executor = ThreadPoolExecutor(MEDIA_THREAD_COUNT)

    async def run_function(
        self, messages: Any, function: Callable[..., Result], *arguments: Any
    ) -> Result:
        """Call `function`, which reads the media of `messages` if that is a list of messages."""
        if isinstance(messages, list) and has_media_parts(messages):
            return await self.run_media_function(function, *arguments)
        return await asyncio.get_running_loop().run_in_executor(None, function, *arguments)

    async def run_media_function(self, function: Callable[..., Result], *arguments: Any) -> Result:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._media_executor, function, *arguments)
