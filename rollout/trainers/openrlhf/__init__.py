"""Runs OpenRLHF on the engine. OpenRLHF has no plugin interface, so a shim replaces `vllm`."""
