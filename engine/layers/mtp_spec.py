"""The description of a checkpoint's multi-token prediction (MTP) head."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MtpSpec:
    """The module names of an MTP head, whose decoder layer has the shape of the model's last."""

    prefix: str  # of the names of all its weights
    layer_module: str
    embedding_norm_module: str
    hidden_norm_module: str
    projection_module: str
    final_norm_module: str
    # Of the checkpoint's copies of the model's embedding and LM head, which are discarded.
    ignored_prefixes: tuple[str, ...] = ()
    is_hidden_state_first: bool = False  # otherwise the projection reads [embedding, hidden state]
