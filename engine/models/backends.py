"""Selects the native or the generic backend's classes. The latter are imported only when used."""

from rollout.engine.layers.spec import ModelSpec
from rollout.engine.models.decoder import Decoder, DecoderWeights


def get_weights_class(spec: ModelSpec) -> type[DecoderWeights]:
    if spec.transformers_config is None:
        return DecoderWeights
    from rollout.engine.models.generic.weights import TransformersWeights

    return TransformersWeights


def get_decoder_class(spec: ModelSpec) -> type[Decoder]:
    if spec.transformers_config is None:
        return Decoder
    from rollout.engine.models.generic.decoder import TransformersDecoder

    return TransformersDecoder
