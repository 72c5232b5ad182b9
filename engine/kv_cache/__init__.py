"""Paged KV storage on the device, and page allocation and prefix caching on the host."""
