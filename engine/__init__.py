"""One rank of the engine. Its entry point is `rollout.engine.core.EngineCore`."""
