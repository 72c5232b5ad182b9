"""Decoder layers. Each one allocates its weights and registers them in a `WeightTable`."""
