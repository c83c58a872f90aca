"""Draft heads made of Transformers' own layers, which has no class for one."""

import copy
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from octavo.executor.draft_head_runner import DraftHeadRunner
from octavo.executor.speculation.head_proposer import HeadProposer
from tests.support.checkpoint_files import edit_tensors
from tests.support.gguf_conversion import architecture_of, change_values
from tests.support.gguf_models import quantize, save_gguf
from tests.support.tiny_models import randomize


class Head(torch.nn.Module):
    """A model of one layer, whose embeddings are a projection of the token's and of a hidden state."""

    def __init__(self, config):
        super().__init__()
        self.layer_count, self.config = config.num_hidden_layers, copy.deepcopy(config)
        config, width = self.config, config.hidden_size
        config.num_hidden_layers, config.first_k_dense_replace, config.mlp_only_layers = 1, 0, []
        config.layer_types = ["full_attention"]
        self.body = AutoModelForCausalLM.from_config(
            config, attn_implementation="eager", experts_implementation="eager"
        )
        self.enorm, self.hnorm = (copy.deepcopy(self.body.model.norm) for _ in range(2))
        self.eh_proj = torch.nn.Linear(2 * width, width, bias=False)
        randomize(self, seed=1).eval()

    def forward(self, embedded, hidden, position_ids=None):
        joined = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(hidden)], dim=1))
        return self.body.model(
            inputs_embeds=joined[None], position_ids=position_ids, use_cache=False
        ).last_hidden_state[0]

    def add_to(self, folder):
        """With the names of the published checkpoints."""
        with tempfile.TemporaryDirectory() as own:
            self.body.save_pretrained(own)
            body = load_file(Path(own, "model.safetensors"))
        parts = [self.eh_proj, self.enorm, self.hnorm, self.body.model.norm]
        layer, parent, names = "mtp.layers.0", "mtp", ["fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"]
        if self.config.model_type == "glm4_moe":
            layer = parent = f"model.layers.{self.layer_count}"
            names, stored = (
                ["eh_proj", "enorm", "hnorm", "shared_head.norm"],
                load_file(Path(folder, "model.safetensors")),
            )
            copies = {"embed_tokens": "model.embed_tokens", "shared_head.head": "lm_head"}
            edit_tensors(folder, {f"{layer}.{name}.weight": stored[f"{own}.weight"] for name, own in copies.items()})
        tensors = {f"{parent}.{name}.weight": part.weight.detach() for name, part in zip(names, parts, strict=True)}
        tensors |= {layer + name.partition(".layers.0")[2]: own for name, own in body.items() if ".layers.0." in name}
        edit_tensors(folder, tensors)
        return self

    def save_gguf(self, path, model, type_name="F32"):
        """The model, and this head after its layers."""
        body, layer = {}, f"blk.{self.layer_count}."
        save_gguf(path, self.body, type_name, edit=body.update)
        tensors = {name.replace("blk.0.", layer): own for name, own in body.items() if name.startswith("blk.0.")}
        tensors[f"{layer}nextn.shared_head_norm.weight"] = body["output_norm.weight"]
        tensors[f"{layer}nextn.eh_proj.weight"] = (quantize(self.eh_proj.weight.detach().numpy(), type_name), type_name)
        for name in ("enorm.weight", "hnorm.weight"):
            values = change_values(self.config, name, self.get_parameter(name).detach())
            tensors[f"{layer}nextn.{name}"] = (values.numpy(), "F32")
        keys = {"block_count": self.layer_count + 1, "nextn_predict_layers": 1}
        if "linear_attention" in (kinds := getattr(model.config, "layer_types", None) or ()):
            keys["attention.recurrent_layers"] = [kind == "linear_attention" for kind in kinds] + [False]
        keys = {f"{architecture_of(model.config)}.{key}": value for key, value in keys.items()}
        save_gguf(path, model, type_name, keys=keys, edit=lambda own: own.update(tensors))
        return str(path)


class Draft(NamedTuple):
    # The sequence's, before the draft.
    context: list[int]
    token_ids: list[int]
    # The head's result for each of them.
    hidden: list[torch.Tensor]


@contextmanager
def recorded_drafts():
    """Gives a list that gets each `Draft` of a head."""
    seen, rounds, propose, draft = [], [], HeadProposer.propose, DraftHeadRunner.draft

    def draft_and_note(*arguments):
        token_ids, hidden = draft(*arguments)
        rounds.append(iter(hidden))
        return token_ids, hidden

    def propose_and_note(self, candidates):
        rounds.clear()
        drafts = propose(self, candidates)
        for candidate, own in zip(candidates, drafts, strict=True):
            context = candidate.sampler.prompt_token_ids + candidate.sampler.output_token_ids
            seen.append(Draft(context, own, [next(rows) for rows in rounds[: len(own)]]))
        return drafts

    with (
        patch.object(HeadProposer, "propose", propose_and_note),
        patch.object(DraftHeadRunner, "draft", draft_and_note),
    ):
        yield seen


@torch.no_grad()
def expected_hidden(
    model, head, draft, make_inputs=lambda token_ids: {"input_ids": torch.tensor([token_ids])}, first=0
):
    """The head's result for each token of the draft, if it has read the context from position `first`."""
    decoder, seen = getattr(model.model, "language_model", model.model), {}

    def note(module, arguments, keywords, output):
        seen.update(keywords, hidden=output.last_hidden_state[0])

    # The draft's own tokens are there for their embeddings and positions. No earlier row sees them.
    token_ids = draft.context + draft.token_ids
    with decoder.register_forward_hook(note, with_kwargs=True):
        model(**make_inputs(token_ids), use_cache=False)
    embedded, positions = seen.get("inputs_embeds"), seen.get("position_ids")
    embedded = decoder.embed_tokens(torch.tensor(token_ids)) if embedded is None else embedded[0]
    positions = torch.arange(len(token_ids))[None] if positions is None else positions
    hidden = torch.cat([torch.zeros_like(embedded[:1]), seen["hidden"][first : len(draft.context) - 1]])
    for end in range(len(draft.context), len(token_ids)):
        hidden = torch.cat([hidden, head(embedded[first:end], hidden, positions[..., first:end])[-1:]])
    return hidden[-len(draft.token_ids) :]
