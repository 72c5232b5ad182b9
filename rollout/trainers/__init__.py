"""Adapters that run the engine as the generation backend of TRL, verl and OpenRLHF."""
