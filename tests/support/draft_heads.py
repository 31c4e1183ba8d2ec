"""Tiny draft heads in their published layouts, and what transformers' modules compute with them.

Each reference has `guess(tokens, first)`: the head's logits after `tokens`, when the model has computed the positions
before `first`, so that `tokens[first]` is its latest token and any later tokens are drafts.
"""

import copy
import json

import torch
import transformers
from safetensors.torch import save_file
from transformers.modeling_layers import MtpModel
from transformers.models.llama import modeling_llama

from tests.support.checkpoints import SHAPE, edit_tensors, load_reference, randomise
from tests.support.gguf_files import convert, write_gguf

MTP_NAMES = {
    "layers.0.enorm.": "mtp.pre_fc_norm_embedding.",
    "layers.0.hnorm.": "mtp.pre_fc_norm_hidden.",
    "layers.0.eh_proj.": "mtp.fc.",
    "layers.0.post_norm.": "mtp.norm.",
    "layers.0.mtp_block.": "mtp.layers.0.",
}
EAGLE3_VOCABULARY = [*range(0, 96, 3), *range(96, 128), 299]  # The model's tokens that the head scores.


def with_mtp_config(model):
    text_config = model.config.get_text_config()
    text_config.num_mtp_layers = 1
    text_config.mtp_layer_types = ["full_attention"]
    return model


def add_mtp_head(folder, load=load_reference):
    """Adds a random head to a Qwen3.5 checkpoint, under the names that Qwen publishes."""
    torch.manual_seed(1)
    head = MtpModel(with_mtp_config(load(folder)), num_mtp_layers=1)
    randomise(head.layers)
    tensors = {
        name.replace(ours, published): tensor.clone()
        for name, tensor in head.state_dict().items()
        for ours, published in MTP_NAMES.items()
        if name.startswith(ours)
    }
    edit_tensors(folder, lambda old: old | tensors)
    return folder


class Reference:
    def __init__(self, model):
        self.model = model
        self._outputs = {}

    def remember(self, tokens, **inputs):
        """Run the model on a whole sequence. `guess` may then be asked about any of its prefixes."""
        with torch.no_grad():
            self._outputs[tuple(tokens)] = self.model(torch.tensor([tokens]), output_hidden_states=True, **inputs)

    def _outputs_for(self, prefix):
        return next(outputs for tokens, outputs in self._outputs.items() if tokens[: len(prefix)] == tuple(prefix))


class MtpReference(Reference):
    """transformers' head, loaded as `generate(use_mtp=True)` loads it. As in vLLM, its layer drafts at every depth."""

    def __init__(self, model):
        super().__init__(model)
        self.head = MtpModel.from_pretrained(with_mtp_config(model), device_map={"": "cpu"})

    def inputs_of(self, tokens):
        """The embedding and the RoPE position of each token."""
        return self.head.embed_tokens(torch.tensor([tokens])), torch.arange(len(tokens)).expand(3, 1, -1)

    @torch.no_grad()
    def guess(self, tokens, first):
        states = self._outputs_for(tokens[:first]).hidden_states[-1][:, :first]
        embeddings, positions = self.inputs_of(tokens)
        for end in range(first + 1, len(tokens) + 1):
            output = self.head.forward_layer(0, states, positions[..., 1:end], None, inputs_embeds=embeddings[:, 1:end])
            states = torch.cat([states, output[:, -1:]], dim=1)
        return self.head.shared_head(states[0, -1])


def save_assistant(model_folder, folder, **fields):
    target = json.loads((model_folder / "config.json").read_text())
    kept = ("model_type", "vocab_size", "head_dim", "sliding_window", "num_key_value_heads", "attention_k_eq_v")
    last_layer = max(target["per_layer_config"], key=int)
    text_config = {name: target[name] for name in kept} | {
        "hidden_size": 48, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"], "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0, "per_layer_config": {1: target["per_layer_config"][last_layer]},
    }  # fmt: skip
    model_type = target["model_type"].replace("_text", "_assistant")
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text_config, backbone_hidden_size=target["hidden_size"], **fields
    )
    torch.manual_seed(1)
    assistant = transformers.AutoModelForCausalLM.from_config(config)
    randomise(assistant)
    assistant.save_pretrained(folder)
    return folder


class AssistantReference(Reference):
    """The loop of transformers' generator. As in llama.cpp, the assistant sees only keys of accepted tokens."""

    def __init__(self, model, folder):
        super().__init__(model)
        self.assistant = load_reference(folder)
        self.assistant.config.use_ordered_embeddings = False  # That shortcut would leave out the small logits.

    def remember(self, tokens):
        super().remember(tokens, return_shared_kv_states=True)

    @torch.no_grad()
    def guess(self, tokens, first):
        outputs = self._outputs_for(tokens[:first])
        starts = {"full_attention": 0, "sliding_attention": max(0, first + 1 - self.model.config.sliding_window)}
        shared = {
            kind: tuple(each[:, :, start:first] for each in outputs.shared_kv_states[kind])
            for kind, start in starts.items()
        }
        state = outputs.hidden_states[-1][:, first - 1 : first]
        for token in tokens[first:]:
            joined = torch.cat([self.model.get_input_embeddings()(torch.tensor([[token]])), state], dim=-1)
            output = self.assistant(inputs_embeds=joined, position_ids=torch.tensor([[first]]), shared_kv_states=shared)
            state = output.last_hidden_state
        return output.logits[0, -1]


class Eagle3(torch.nn.Module):
    """EAGLE-3, from transformers' Llama modules, since transformers itself has no such head."""

    def __init__(self, config, options):
        super().__init__()
        width, taps_width = config.hidden_size, 3 * SHAPE["hidden_size"]
        wide = copy.deepcopy(config)
        wide.hidden_size = 2 * width
        self.options = options
        self.rotary = modeling_llama.LlamaRotaryEmbedding(config)
        self.midlayer = modeling_llama.LlamaDecoderLayer(config, 0)
        self.midlayer.self_attn = modeling_llama.LlamaAttention(wide, 0)
        self.midlayer.self_attn.o_proj = torch.nn.Linear(config.num_attention_heads * config.head_dim, width, False)
        self.midlayer.hidden_norm = modeling_llama.LlamaRMSNorm(width)
        self.fc = torch.nn.Linear(taps_width, width, bias=False)
        self.norm = modeling_llama.LlamaRMSNorm(width)
        self.lm_head = torch.nn.Linear(width, options["draft_vocab_size"], bias=False)
        self.input_norm = modeling_llama.LlamaRMSNorm(taps_width) if options.get("norm_before_fc") else None
        self.embed_tokens = torch.nn.Embedding(config.vocab_size, width) if width != SHAPE["hidden_size"] else None

    def forward(self, embeddings, states):
        layer = self.midlayer
        length = states.shape[1]
        normed = layer.hidden_norm(states)
        joined = torch.cat([layer.input_layernorm(embeddings), normed], dim=-1)
        mask = torch.full((length, length), -torch.inf).triu(1)[None, None]
        attended, _ = layer.self_attn(joined, self.rotary(states, torch.arange(length)[None]), mask)
        hidden = attended + (normed if self.options.get("norm_before_residual") else states)
        return hidden + layer.mlp(layer.post_attention_layernorm(hidden))


class Eagle3Reference(Reference):
    def __init__(self, model, folder, tapped_layers, is_nested=False, width=SHAPE["hidden_size"], **options):
        """Saves a random head, in the layout of `speculators` if `is_nested`, or else in that of EAGLE itself."""
        super().__init__(model)
        options = {"draft_vocab_size": len(EAGLE3_VOCABULARY)} | options
        fields = SHAPE | {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": width, "head_dim": 16}
        config = transformers.LlamaConfig(**fields, attn_implementation="eager")
        torch.manual_seed(1)
        self.head = Eagle3(config, options)
        randomise(self.head)
        self._tapped_layers = tapped_layers
        self._token_ids = torch.arange(SHAPE["vocab_size"])
        tensors = self.head.state_dict()
        if options["draft_vocab_size"] != SHAPE["vocab_size"]:
            self._token_ids = torch.tensor(EAGLE3_VOCABULARY)
            tensors["d2t"] = self._token_ids - torch.arange(len(EAGLE3_VOCABULARY))
            tensors["t2d"] = torch.isin(torch.arange(SHAPE["vocab_size"]), self._token_ids)
        if is_nested:
            tensors = {name.replace("midlayer", "layers.0"): tensor for name, tensor in tensors.items()}
            fields = {"transformer_layer_config": fields, "speculators_model_type": "eagle3"}
        architecture = "Eagle3Speculator" if is_nested else "LlamaForCausalLMEagle3"
        folder.mkdir(exist_ok=True)
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(fields | options | {"architectures": [architecture]}))

    @torch.no_grad()
    def guess(self, tokens, first):
        head = self.head
        layer_inputs = self._outputs_for(tokens[:first]).hidden_states
        taps = torch.cat([layer_inputs[layer][:, :first] for layer in self._tapped_layers], dim=-1)
        states = head.fc(head.input_norm(taps) if head.input_norm else taps)
        embeddings = (head.embed_tokens or self.model.get_input_embeddings())(torch.tensor([tokens]))
        for end in range(first + 1, len(tokens) + 1):
            output = head(embeddings[:, 1:end], states)[:, -1:]
            states = torch.cat([states, head.norm(output) if head.options.get("norm_output") else output], dim=1)
        logits = torch.full((SHAPE["vocab_size"],), -torch.inf)
        return logits.index_copy(0, self._token_ids, head.lm_head(head.norm(output[0, 0])))


def write_mtp_ggufs(folder, out):
    """Writes three GGUF files, as llama.cpp's converter does: the model with its head, without it, and the head."""
    reference = MtpReference(load_reference(folder))
    keys, model_tensors = convert(reference.model)
    config = reference.model.config
    layers = config.num_hidden_layers
    # The head's layer is converted as the last layer of a model that has one more.
    longer = copy.deepcopy(reference.model)
    head = reference.head.layers[0]
    longer.model.layers.append(head.mtp_block)
    longer.config.num_hidden_layers = layers + 1
    prefix = f"blk.{layers}."
    head_tensors = {name: tensor for name, tensor in convert(longer)[1].items() if name.startswith(prefix)}
    norms = {"enorm": head.enorm, "hnorm": head.hnorm, "shared_head_norm": head.post_norm}
    extras = {name: norm.weight + 1 for name, norm in norms.items()} | {"eh_proj": head.eh_proj.weight}
    head_tensors |= {f"{prefix}nextn.{name}.weight": (each.detach().numpy(), "F32") for name, each in extras.items()}
    copies = {name: tensor for name, tensor in model_tensors.items() if not name.startswith("blk.")}
    architecture = keys["general.architecture"]
    head_keys = keys | {f"{architecture}.block_count": layers + 1, f"{architecture}.nextn_predict_layers": 1}
    write_gguf(out / "whole.gguf", head_keys, model_tensors | head_tensors)
    write_gguf(out / "bare.gguf", keys, model_tensors)
    write_gguf(out / "mtp-bare.gguf", head_keys, copies | head_tensors)


def write_assistant_gguf(folder, path):
    assistant = load_reference(folder)
    text_model = transformers.AutoModelForCausalLM.from_config(assistant.config.text_config)
    text_model.model = assistant.model
    keys, tensors = convert(text_model)
    keys = {key.replace("gemma4.", "gemma4-assistant."): value for key, value in keys.items()} | {
        "general.architecture": "gemma4-assistant",
        "gemma4-assistant.embedding_length_out": assistant.config.backbone_hidden_size,
        "gemma4-assistant.nextn_predict_layers": len(assistant.model.layers),
    }
    for name in ("pre_projection", "post_projection"):
        tensors[f"nextn.{name}.weight"] = (getattr(assistant, name).weight.detach().numpy(), "F32")
    return write_gguf(path, keys, tensors)
