"""Online training of the draft model on the engine's own rollouts.

Data flows from `ReplayBuffer` (token ids on the host) through `FeatureExtractor` (a prefill of the
target model) and `FeatureBuffer` (hidden states on the device) to `TrainableDraftModel`.
`DraftTrainer` drives that pipeline, and `TrainingTimeBudget` decides for how long. Each
architecture supplies a `TrainingSpec` and a `DraftNetwork`.
"""
