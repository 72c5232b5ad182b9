"""The generic backend: transformers' own modules over the engine's attention, cache and weights.

Importing its modules loads transformers' model code, which takes seconds, so they are imported only
for a model that needs them.
"""
