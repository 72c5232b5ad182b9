"""Tiny sequence classification models."""

import torch
from transformers import AutoModelForSequenceClassification

from tests.utils.models import PAD, make_tiny_model


def make_tiny_classifier(model_type="llama", seed=0, **config):
    language_model = make_tiny_model(model_type, seed, pad_token_id=PAD, **config)
    classifier = AutoModelForSequenceClassification.from_config(language_model.config)
    classifier.model = language_model.model
    classifier.eval().requires_grad_(False)
    classifier.score.weight.normal_(0, 0.1, generator=torch.Generator().manual_seed(seed))
    return classifier
