"""Reads and preprocesses images and videos. An engine imports this with its first media prompt."""
