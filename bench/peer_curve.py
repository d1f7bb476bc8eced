"""PyTorch's half of curve.lua: train from the weights, batches and rates in argv[1], on argv[2]."""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from peer_transformers import Llama, LlamaShape
from torch import Tensor


def read_safetensors(path: str) -> dict[str, Tensor]:
    """Hosts with PyTorch do not all have the safetensors package."""
    content = bytearray(Path(path).read_bytes())
    start = 8 + int.from_bytes(content[:8], "little")
    dtypes = {"F32": torch.float32, "F64": torch.float64, "I64": torch.int64}
    tensors = {}
    for name, entry in json.loads(content[8:start]).items():
        if name != "__metadata__":
            first, last = entry["data_offsets"]
            flat = torch.frombuffer(content[start + first : start + last], dtype=dtypes[entry["dtype"]])
            tensors[name] = flat.view(entry["shape"])
    return tensors


def gpt2_logits(w: dict[str, Tensor], ids: Tensor) -> Tensor:
    def norm(x: Tensor, name: str) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], w[name + ".weight"], w[name + ".bias"])

    def project(x: Tensor, name: str) -> Tensor:
        return F.linear(x, w[name + ".weight"].T, w[name + ".bias"])

    x = F.embedding(ids, w["wte.weight"]) + w["wpe.weight"][: ids.shape[1]]
    for layer in range(sum(name.endswith("ln_1.bias") for name in w)):
        h = f"h.{layer}."
        packed = project(norm(x, h + "ln_1"), h + "attn.c_attn")
        q, k, v = packed.unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + project(y.transpose(1, 2).flatten(2), h + "attn.c_proj")
        y = F.gelu(project(norm(x, h + "ln_2"), h + "mlp.c_fc"), approximate="tanh")
        x = x + project(y, h + "mlp.c_proj")
    return F.linear(norm(x, "ln_f"), w["wte.weight"])


def load_model(w: dict[str, Tensor], device: torch.device) -> tuple[Callable[[Tensor], Tensor], list[Tensor]]:
    """The function from ids to logits that the weights' names call for, and its parameters."""
    if "wte.weight" in w:
        weights = {name: weight.to(device).requires_grad_() for name, weight in w.items()}
        return partial(gpt2_logits, weights), list(weights.values())
    (vocab, width), (context, head_width) = w["tokens.weight"].shape, w["cos"].shape
    layers = sum(name.endswith("norm1.weight") for name in w)
    kv_heads, hidden = len(w["blocks.0.k.weight"]) // head_width, len(w["blocks.0.up.weight"])
    with torch.device(device):
        model = Llama(LlamaShape(layers, width // head_width, kv_heads, head_width, hidden, vocab, context))
    model.load_state_dict(w)
    return model, list(model.parameters())


def main() -> None:
    stored, device = read_safetensors(sys.argv[1]), torch.device(sys.argv[2])
    batches, rates = stored.pop("batches").to(device), stored.pop("rates").tolist()
    logits_of, parameters = load_model(stored, device)
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    for batch, rate in zip(batches, rates, strict=True):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = F.cross_entropy(logits_of(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()
        print(loss.item())


if __name__ == "__main__":
    main()
