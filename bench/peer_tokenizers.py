"""The work of tokenizers.lua, which sends it as JSON, in the tokenizers package on one thread."""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer


def seconds(work: Callable[..., Any], *arguments: Any) -> float:
    """The best of three runs."""
    times = []
    for _ in range(3):
        start = time.process_time()
        work(*arguments)
        times.append(time.process_time() - start)
    return min(times)


def measure(source: str, texts: dict[str, str]) -> dict[str, Any]:
    tokenizer = AutoTokenizer.from_pretrained(source).backend_tokenizer
    tokenizer.no_truncation()
    tokenizer.no_padding()
    row: dict[str, Any] = {"system": "tokenizers", "source": source}
    row["open_ms"] = 1e3 * seconds(Tokenizer.from_str, tokenizer.to_str())
    encode = tokenizer.encode_batch_fast  # the quickest call: it keeps no offsets
    for name, text in texts.items():
        row[f"{name}_mb_per_s"] = len(text.encode()) / 1e6 / seconds(encode, [text])
    lines = [line for line in texts["prose"].split("\n") if line]
    row["line_us"] = 1e6 * seconds(encode, lines) / len(lines)
    ids = encode([texts["prose"]])[0].ids
    row["decode_ns_per_id"] = 1e9 * seconds(tokenizer.decode, ids, False) / len(ids)
    return row


def main() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    request = json.load(sys.stdin.buffer)
    for source in request["sources"]:
        print(json.dumps(measure(source, request["texts"])), flush=True)


if __name__ == "__main__":
    main()
