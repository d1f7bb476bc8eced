"""Small decoders with random weights, saved by transformers, and what transformers computes with them."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

SIZES = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
ROTARY = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 64}
MIXTURE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
GEMMA = {"head_dim": 16, "sliding_window": 5, "query_pre_attn_scalar": 24}
SHORT = {"original_max_position_embeddings": 16}

# Each is written as transformers 4 would have, and again by the installed version.
CONFIGS: dict[str, dict[str, Any]] = {
    "llama": {"rope_theta": 500.0, "rope_scaling": None},
    "llama with biases, tied": {
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "head_dim": 12,
        "hidden_act": "gelu",
    },
    "llama linear": {"rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama dynamic": {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 10},
    "llama llama3": {
        "rope_theta": 100.0,
        "rope_scaling": SHORT
        | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.5, "high_freq_factor": 2.0},
    },
    "llama longrope": {
        "rope_scaling": SHORT
        | {"rope_type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.5], "long_factor": [1.5, 2.0, 4.0, 8.0]}
    },
    "llama yarn": {
        "rope_theta": 30.0,
        "rope_scaling": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}
        | {"mscale": 1.0, "mscale_all_dim": 0.5, "beta_fast": 4.0, "truncate": False},
    },
    "mistral": {"sliding_window": 5},
    "mistral without a window": {"sliding_window": None},
    "qwen2 yarn": {"sliding_window": 3, "rope_scaling": SHORT | {"type": "yarn", "factor": 4.0}},
    "qwen2 with a window": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {"head_dim": 16, "attention_bias": True, "tie_word_embeddings": True},
    "qwen3_moe": MIXTURE | {"norm_topk_prob": True, "mlp_only_layers": [], "output_router_logits": True},
    "qwen3_moe with dense layers": MIXTURE
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1]}
    | {"use_sliding_window": True, "sliding_window": 6},
    "gemma3_text": GEMMA | {"sliding_window_pattern": 2, "final_logit_softcapping": 3.0},
    "gemma3_text scaled": GEMMA
    | {
        "layer_types": ["full_attention", "sliding_attention"],
        "rope_theta": 300.0,
        "rope_local_base_freq": 20.0,
    }
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "gpt2": {},
    "gpt2 untied": {
        "tie_word_embeddings": False,
        "scale_attn_by_inverse_layer_idx": True,
        "activation_function": "relu",
        "n_inner": 40,
    },
}


def write(name: str, folder: str) -> Any:
    """Saves a model to `folder`, with the older spelling of its settings beside it, and returns it."""
    model_type = name.split()[0]
    fields = (SIZES | {"n_positions": 64} if model_type == "gpt2" else ROTARY) | CONFIGS[name]
    fields |= {"bos_token_id": None, "eos_token_id": None}
    text = json.dumps(fields | {"model_type": model_type, "torch_dtype": "float32"})
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(fields)))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size="20KB" if "qwen" in name else "1GB")
    Path(folder, "older.json").write_text(text)
    return model


def results(model: Any, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor) -> dict[str, Any]:
    """Ids and positions count from 1, as do the ids in the result."""
    ids, positions = ids - 1, positions - 1
    found = {"keys": sorted(model.state_dict())}
    greedy = model.generate(ids[:1, :5], do_sample=False, max_new_tokens=14)
    found["greedy"] = (greedy[0, 5:] + 1).tolist()
    found["logits"] = model(ids).logits
    found["packed"] = model(ids, position_ids=positions, use_cache=False).logits
    padded = model(ids, attention_mask=mask, labels=ids.masked_fill(~(mask & mask.roll(1, 1)), -100))
    padded.loss.backward()
    return found | {
        "padded": padded.logits,
        "loss": padded.loss,
        "grad": model.get_input_embeddings().weight.grad,
    }


def reopened_logits(folder: str, ids: torch.Tensor) -> torch.Tensor:
    """The logits of a folder that Tycho wrote, which must load with nothing missing or left over."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model(ids - 1).logits


def write_gemma_with_images(folder: str, ids: torch.Tensor) -> torch.Tensor:
    """Saves a Gemma 3 that also reads images, and returns its logits for text."""
    vision = SIZES | {"intermediate_size": 8, "image_size": 8, "patch_size": 4}
    text = ROTARY | GEMMA | {"sliding_window_pattern": 2, "initializer_range": 0.2}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.save_pretrained(folder)
    return model(ids - 1).logits
