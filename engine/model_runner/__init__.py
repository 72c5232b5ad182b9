"""Executes the scheduler's batches on the device."""
