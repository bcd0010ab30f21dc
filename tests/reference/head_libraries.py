"""Run a draft head in f32, with transformers or mlx-vlm."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from mlx_vlm.speculative.drafters.qwen3_5_mtp.config import Qwen3_5MTPConfig
from mlx_vlm.speculative.drafters.qwen3_5_mtp.qwen3_5_mtp import Qwen3_5MTPDraftModel
from transformers import DynamicCache, Gemma4AssistantForCausalLM
from transformers.modeling_layers import MtpModel

from arrays import to_mlx, to_torch
from checkpoint import Checkpoint, text_config
from libraries import Model

# Gives a head's next hidden state from embeddings, hidden states and positions, each with a row for every token.
Layer = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Head(ABC):
    target: Any
    source: str
    position_error: int = 0
    """Moves the positions of the drafted tokens, to show that a case would notice."""

    @abstractmethod
    def last_logits(self, text: list[int], fed: torch.Tensor) -> torch.Tensor:
        """The logits after the target has read `text`, and the head each row of `fed`."""


@dataclass(frozen=True, kw_only=True)
class Mtp(Head):
    layer: Layer

    def last_logits(self, text: list[int], fed: torch.Tensor) -> torch.Tensor:
        """Each token goes with the hidden state before it. There is no cache, so each pass reads all the rows."""
        ids = torch.tensor([text]).expand(len(fed), -1)
        hidden = self.target.model(input_ids=ids, use_cache=False).last_hidden_state
        embeddings = self.target.get_input_embeddings()(torch.cat([ids[:, 1:], fed], 1))
        for rows in range(len(text), len(text) + fed.shape[1]):
            positions = torch.arange(1, rows + 1)
            positions[len(text) - 1 :] += self.position_error
            output = self.layer(embeddings[:, :rows], hidden, positions.expand(len(fed), -1))
            hidden = torch.cat([hidden, output[:, -1:]], 1)
        return self.target.lm_head(hidden[:, -1])


@dataclass(frozen=True, kw_only=True)
class Assistant(Head):
    network: Any

    def last_logits(self, text: list[int], fed: torch.Tensor) -> torch.Tensor:
        """The loop of transformers' candidate generator, after a step of one token."""
        ids, body = torch.tensor([text]).expand(len(fed), -1), self.target.model.language_model
        cache = DynamicCache(config=body.config)
        if len(text) > 1:
            body(input_ids=ids[:, :-1], cache=cache, use_cache=True)
        step = body(input_ids=ids[:, -1:], cache=cache, use_cache=True, return_shared_kv_states=True)
        hidden, position = step.last_hidden_state, torch.tensor([[len(text) + self.position_error]])
        for token in fed.T:
            joined = torch.cat([self.target.get_input_embeddings()(token[:, None]), hidden], -1)
            output = self.network(inputs_embeds=joined, position_ids=position, shared_kv_states=step.shared_kv_states)
            hidden = output.last_hidden_state
        return output.logits[:, 0]


def transformers_head(checkpoint: Checkpoint, target: Model) -> Head:
    """transformers knows the head by its number in the published models, and only some configs describe it."""
    network, config = target.network, target.network.config
    network._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{config.num_hidden_layers}.*"]
    config.num_mtp_layers, config.mtp_mlp_layer_types = 1, ["sparse"]
    config.mtp_layer_types = (getattr(config, "layer_types", None) or [])[:1] or None
    with TemporaryDirectory() as scratch:
        config.name_or_path = checkpoint.write(Path(scratch))
        head = MtpModel.from_pretrained(network).eval()
    # A layer of GLM-5 returns its indexer's selection too.
    head.layers[0].mtp_block.register_forward_hook(lambda _, __, out: out[0] if isinstance(out, tuple) else out)

    def layer(embeddings: torch.Tensor, hidden: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return head.layers[0](
            embeddings,
            hidden,
            position_embeddings=head.rotary_emb(embeddings, position_ids=positions),
            position_ids=positions,
            cache=None,
            **head.create_masks_for_mtp_layer(0, embeddings, None, None),
        )

    return Mtp(network, target.source, layer=layer)


def mlx_vlm_head(checkpoint: Checkpoint, target: Model) -> Head:
    """The target is still transformers', which drops the head's weights."""
    head = Qwen3_5MTPDraftModel(Qwen3_5MTPConfig.from_dict({"text_config": dict(text_config(checkpoint.config))}))
    stored = {name: to_mlx(it.float()) for name, it in checkpoint.tensors.items() if name.startswith("mtp.")}
    head.load_weights(list(head.sanitize(stored).items()))

    def layer(embeddings: torch.Tensor, hidden: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return to_torch(head._forward_hidden(to_mlx(embeddings), to_mlx(hidden), None, to_mlx(positions.int())))

    return Mtp(target.network, f"mlx-vlm {version('mlx-vlm')}, over {target.source}", layer=layer)


def assistant_of(checkpoint: Checkpoint, target: Model) -> Head:
    with TemporaryDirectory() as scratch:
        network, report = Gemma4AssistantForCausalLM.from_pretrained(
            checkpoint.write(Path(scratch)), dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
    assert not report["missing_keys"] and not report["unexpected_keys"], report
    return Assistant(target.network, target.source, network=network)
