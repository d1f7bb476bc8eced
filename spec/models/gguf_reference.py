"""GGUF files that the gguf package writes and reads, laid out as llama.cpp's converter does."""

from typing import Any

import gguf
import numpy as np
import torch
import transformers

ARCHITECTURES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gemma3_text": "gemma3"}
SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


def write_model(model_type: str, path: str, ids: torch.Tensor, most_tensors: int) -> torch.Tensor:
    """Writes a model in Q5_1, and gives the logits of transformers for the values in the file."""
    extra = {"sliding_window": 5, "query_pre_attn_scalar": 16} if model_type == "gemma3_text" else {}
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **HEADS, **extra)
    torch.manual_seed(1)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    name, kind = ARCHITECTURES[model_type], gguf.GGMLQuantizationType.Q5_1
    names = gguf.get_tensor_name_map({v: k for k, v in gguf.MODEL_ARCH_NAMES.items()}[name], 2)
    writer = gguf.GGUFWriter(path, name, split_max_tensors=most_tensors)
    for key, parameter in model.named_parameters():
        values = (parameter.data + 0.2 * torch.randn_like(parameter)).numpy()
        stored = gguf.quants.quantize(values, kind) if values.ndim == 2 else values
        parameter.data = torch.from_numpy(
            gguf.quants.dequantize(stored, kind) if values.ndim == 2 else values
        )
        if name == "llama" and ("q_proj" in key or "k_proj" in key):
            stored = stored.reshape(-1, 2, 8, stored.shape[1]).swapaxes(1, 2).reshape(stored.shape)
        if name == "gemma3" and key.endswith("norm.weight"):
            stored = stored + 1
        own = names.get_name(key, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(str(own), stored, raw_dtype=kind if values.ndim == 2 else None)
    writer.add_block_count(2)
    writer.add_embedding_length(64)
    writer.add_feed_forward_length(96)
    writer.add_head_count(4)
    writer.add_head_count_kv(2)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if extra:
        writer.add_sliding_window(5)
    finish(writer)
    return model(ids - 1).logits


def finish(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_plain(path: str, block_type: str) -> None:
    """Writes every kind of metadata, a float16 tensor, and zeros of the given type."""
    writer = gguf.GGUFWriter(path, "none")
    writer.add_custom_alignment(64)
    writer.add_int8("small", -3)
    writer.add_uint64("large", 2**63 + 1)
    writer.add_float64("real", 0.1)
    writer.add_bool("flag", False)
    writer.add_array("nested", [["a", "é"], ["b"]])
    writer.add_tensor("halves", np.arange(6, dtype=np.float16).reshape(2, 3))
    kind = gguf.GGMLQuantizationType[block_type]
    writer.add_tensor("blocks", np.zeros((3, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), raw_dtype=kind)
    finish(writer)


def read_tensor(path: str, name: str) -> torch.Tensor:
    found = next(tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == name)
    return torch.from_numpy(gguf.quants.dequantize(found.data, found.tensor_type).copy())
