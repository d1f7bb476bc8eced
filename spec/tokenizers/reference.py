"""What transformers does with a tokenizer's folder, and small tokenizers in the styles of published ones."""

import json
import random
import struct
from pathlib import Path

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

transformers.logging.set_verbosity_error()

TEXTS = [
    "",
    " ",
    "Hello, world! It's 2 o'clock; we'll see what they'd've DON'T done . I do n't , I do not ' know ' 's",
    " leading, trailing  and   inner spaces ",
    "\ttabs\t\tand\n\nlines\r\n\r \n end\n",
    "odd\u00a0white\u2003space\u0085\u180e \u1680\u2028\u2029\u202f\u205f\u3000\x0b\x0c\x1c\u200b\ufeff x",
    "controls \x00\x01\x04\x1b[0m\x7f\x80\x9f\u00ad\u200d\u202e\ufffd\ue000\U000e0001\U0010ffff\u0378.",
    "Crème brûlée, nai\u0308ve, Ångström \u212b, Straße, İstanbul ıI, ǅ, ΟΔΥΣΣΕΥΣ, it'ſ 'LL ẞ",
    "a\u0301\u0323\u0328 q\u0307\u0323 \u0301alone \u0958 \u0344 \u1e9b\u0323 o" + "\u0301\u0316" * 20,
    "日本語のテキスト、中文（简体）。ｶﾞｷﾞ Ｆｕｌｌ\u0301",
    "한국어 \u1112\u1161\u11ab 가\u11a7 \U00020000\U0002b820\uf900",
    "Привет, мир! مرحبا بالعالم ﷺ שָׁלוֹם नमस्ते दुनिया สวัสดีครับ ሰላም தமிழ்",
    "👩\u200d💻 👍🏽 🇯🇵🇫🇷 ❤\ufe0f 1\ufe0f\u20e3 🎉🎉🫠",
    "12345678901 3.14 1,000,000  42 x2 ٣٤٥ ²³½ Ⅻ ① ⓐb ﬁﬂ ™ … ",
    'def f(x):\n    return {"a": x[0] ** 2}  # a_b/c\\d $5 + <b>~`^|</b>\n\n\n',
    "▁marks▁▁and ▁ ##hashes a##b Ġ Ċ <0x41> </w> <|1.50|> <|1.5|>",
    "a" * 300 + " " * 70 + "=" * 77 + "thequickbrownfox" * 5 + "\n" * 40,
]


def awkward_texts(tokenizer: transformers.PreTrainedTokenizerBase, count: int) -> list[str]:
    """The fixed texts, and random ones made of their pieces and of the added tokens."""
    draw = random.Random(1)
    added = [str(token) for token in tokenizer.added_tokens_decoder.values()] or ["x"]
    added = added[:20] + added[-10:]

    def piece() -> str:
        text, kind = draw.choice(TEXTS), draw.random()
        start = draw.randrange(len(text) + 1)
        if kind < 0.25:
            return draw.choice([str, str, str, str.upper])(draw.choice(added))
        return draw.choice([" ", "  ", "\n", "a"]) if kind < 0.5 else text[start : start + draw.randint(1, 9)]

    return TEXTS + ["".join(piece() for _ in range(draw.randint(1, 9))) for _ in range(count)]


def from_one(rows: list[list[int]]) -> list[list[int]]:
    return [[value + 1 for value in row] for row in rows]


def observe(source: str, count: int) -> str:
    """JSON with ids that count from 1."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    texts, draw = awkward_texts(tokenizer, count), random.Random(2)
    encoded = [tokenizer.encode(text) for text in texts]
    drawn = [[draw.randrange(min(len(tokenizer), top)) for _ in range(12)] for top in [300, 10**6] * 20]
    seen = {
        "size": len(tokenizer),
        "fields": {name: getattr(tokenizer, name) for name in ["padding_side", "special_tokens_map"]},
        "inputs": tokenizer.model_input_names,
        "texts": texts,
        "ids": from_one(encoded),
        "bare": from_one([tokenizer.encode(text, add_special_tokens=False) for text in texts]),
        "split": from_one([tokenizer.encode(text, split_special_tokens=True) for text in texts]),
        "lists": from_one(encoded + drawn),
        "decoded": [tokenizer.decode(ids) for ids in encoded + drawn],
        "skipped": [tokenizer.decode(ids, skip_special_tokens=True) for ids in encoded + drawn],
        "batches": [],
    }
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    for options in [
        {},
        {"max_length": 20, "truncation": True},
        {"max_length": 21, "truncation": True, "text_pair": texts[3:15], "padding_side": "left"},
        {"max_length": 16, "truncation": True, "text_pair": texts[2:14], "add_special_tokens": False},
        {"max_length": 24, "truncation": "only_first", "text_pair": ["so"] * 12, "padding": "max_length"},
        {"text_pair": texts[3:15], "pad_to_multiple_of": 8},
    ]:
        batch = tokenizer(texts[2:14], **{"padding": True, "return_token_type_ids": True, **options})
        seen["batches"].append(
            {
                "options": options,
                "ids": from_one(batch["input_ids"]),
                "mask": [[bool(value) for value in row] for row in batch["attention_mask"]],
                "types": from_one(batch["token_type_ids"]),
            }
        )
    return json.dumps(seen)


def character_map(rules: dict[str, str]) -> bytes:
    """SentencePiece's format, with a block of 256 units for the children of each node."""
    units, texts, blocks = [256 << 10] + [0] * 511, b"", {b"": 256}
    for old, new in rules.items():
        key = old.encode()
        for end in range(1, len(key) + 1):
            place = blocks[key[: end - 1]] ^ key[end - 1]
            if key[:end] not in blocks:
                blocks[key[:end]] = len(units)
                units[place] = (place ^ len(units)) << 10 | key[end - 1]
                units += [0] * 256
        units[place] |= 1 << 8
        units[blocks[key]] = 1 << 31 | len(texts)
        texts += new.encode() + b"\0"
    return struct.pack(f"<{len(units) + 1}I", 4 * len(units), *units) + texts


RULES = {
    "\n": " ",
    "\t": " ",
    "\r": " ",
    "\x01": "",
    "Ｆ": "F",
    "ﬁ": "fi",
    "i\u0308": "ï",
    "ｶﾞ": "ガ",
    "ｶ": "カ",
}
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
WORDS += r"|\s*[\r\n]+|\s+(?!\S)|\s+"
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
CORPUS = TEXTS[2:5] * 3 + TEXTS[7:9] + TEXTS[12:14] + ["日本語 " * 3]
FLAGGED = [
    AddedToken("<l>", lstrip=True),
    AddedToken("<r>", rstrip=True, normalized=False),
    AddedToken("<lr>", lstrip=True, rstrip=True, special=True),
    AddedToken("ing", single_word=True),
    AddedToken("Héllo World", normalized=True),
    AddedToken("<l>>", normalized=False),
    AddedToken("café", normalized=False),
    AddedToken("\n\n", normalized=False),
]


def trained(model: models.Model, special: list[str], **parts: object) -> Tokenizer:
    """With a vocabulary that lacks most scripts. `bytes` adds the tokens that such text falls back on."""
    tokenizer, spells_bytes = Tokenizer(model), parts.pop("bytes", False)
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    options = {"vocab_size": 500, "special_tokens": special, "show_progress": False}
    if isinstance(model, models.BPE):
        alphabet = pre.ByteLevel.alphabet() if isinstance(tokenizer.decoder, decoders.ByteLevel) else []
        affixes = {name: getattr(model, name) for name in ["continuing_subword_prefix", "end_of_word_suffix"]}
        affixes = {name: affix for name, affix in affixes.items() if affix}
        trainer = trainers.BpeTrainer(initial_alphabet=alphabet, **options, **affixes)
    elif isinstance(model, models.Unigram):
        trainer = trainers.UnigramTrainer(unk_token="<unk>", **options)
    else:
        kind = trainers.WordPieceTrainer if isinstance(model, models.WordPiece) else trainers.WordLevelTrainer
        trainer = kind(**options)
    tokenizer.train_from_iterator(CORPUS, trainer)
    if spells_bytes:
        whole = json.loads(tokenizer.to_str())
        vocab = whole["model"]["vocab"]
        for token in BYTES:
            if isinstance(vocab, list):
                vocab.append([token, -30.0])
            else:
                vocab.setdefault(token, len(vocab))
        whole["model"]["byte_fallback"] = True
        tokenizer = Tokenizer.from_str(json.dumps(whole))
    tokenizer.add_tokens(FLAGGED)
    return tokenizer


def starting_with(token: str, number: int) -> processors.TemplateProcessing:
    return processors.TemplateProcessing(f"{token} $A", f"{token} $A {token}:1 $B:1", [(token, number)])


def families() -> dict[str, tuple[Tokenizer, str, dict]]:
    """Each with its model_type and tokenizer_config.json."""
    fallback = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    llama = {
        "bytes": True,
        "decoder": decoders.Sequence([*fallback, decoders.Strip(" ", 1, 0)]),
        "post_processor": starting_with("<s>", 1),
    }
    marks, named = ["<unk>", "<s>", "</s>"], {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    spaces = normalizers.Replace(" ", "▁")
    llama2 = trained(
        models.BPE(unk_token="<unk>", fuse_unk=True),
        marks,
        normalizer=normalizers.Sequence([normalizers.Prepend("▁"), spaces]),
        **llama,
    )
    mistral = trained(
        models.BPE(unk_token="<unk>", fuse_unk=True),
        marks,
        pre_tokenizer=pre.Metaspace(prepend_scheme="first", split=False),
        **llama,
    )
    byte_level = {
        "pre_tokenizer": pre.Sequence(
            [pre.Split(Regex(WORDS), "isolated"), pre.ByteLevel(add_prefix_space=False, use_regex=False)]
        ),
        "decoder": decoders.ByteLevel(),
    }
    llama3 = trained(
        models.BPE(ignore_merges=True),
        ["<|begin_of_text|>", "<|eot_id|>"],
        post_processor=processors.Sequence([processors.ByteLevel(), starting_with("<|begin_of_text|>", 0)]),
        **byte_level,
    )
    qwen = trained(models.BPE(), ["<|endoftext|>", "<|im_end|>"], normalizer=normalizers.NFC(), **byte_level)
    gemma = trained(
        models.BPE(unk_token="<unk>", fuse_unk=True),
        ["<pad>", "<eos>", "<bos>", "<unk>"],
        bytes=True,
        normalizer=spaces,
        pre_tokenizer=pre.Split(" ", "merged_with_previous"),
        decoder=decoders.Sequence(fallback),
        post_processor=starting_with("<bos>", 2),
    )
    pieces = {
        "normalizer": normalizers.Sequence(
            [normalizers.Precompiled(character_map(RULES)), normalizers.Replace(Regex(" {2,}"), " ")]
        ),
        "pre_tokenizer": pre.Metaspace(),
        "decoder": decoders.Metaspace(),
    }
    t5 = trained(models.Unigram(), ["<pad>", "</s>", "<unk>"], **pieces)
    xlm = trained(models.Unigram(), ["<s>", "<pad>", "</s>", "<unk>"], **pieces)
    bert = trained(
        models.WordPiece(unk_token="[UNK]"),
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]"],
        normalizer=normalizers.BertNormalizer(),
        pre_tokenizer=pre.BertPreTokenizer(),
        decoder=decoders.WordPiece(),
        post_processor=processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2)),
    )
    roberta = trained(
        models.BPE(),
        ["<s>", "<pad>", "</s>"],
        pre_tokenizer=pre.ByteLevel(add_prefix_space=True),
        decoder=decoders.ByteLevel(),
        post_processor=processors.RobertaProcessing(("</s>", 2), ("<s>", 0)),
    )
    as_it_is, as_llama = {"tokenizer_class": "PreTrainedTokenizerFast"}, {"tokenizer_class": "LlamaTokenizer"}
    ends = {"eos_token": "<|im_end|>", "bos_token": None, "unk_token": None}
    return {
        "Llama 2": (llama2, "llama", {**as_llama, "add_bos_token": False, "add_eos_token": True}),
        "Llama 2, legacy": (llama2, "llama", {**as_llama, "legacy": True, "padding_side": "right"}),
        "Llama 2, no space": (llama2, "llama", {**as_llama, "add_prefix_space": False}),
        "Llama 2, as it is": (llama2, "llama", {**as_it_is, **named}),
        "Mistral": (mistral, "mistral", {**as_llama, **named, "legacy": True}),
        "Llama 3": (
            llama3,
            "llama",
            {**as_it_is, "eos_token": "<|eot_id|>", "clean_up_tokenization_spaces": True},
        ),
        "Llama 3, misnamed": (llama3, "llama", {**as_llama, "eos_token": "<|eot_id|>"}),
        "Qwen2": (qwen, "qwen2", {**as_llama, **ends, "additional_special_tokens": ["<lr>", "<new>"]}),
        "Qwen3": (qwen, "qwen3", {"tokenizer_class": "Qwen2Tokenizer", **ends}),
        "Gemma 3": (
            gemma,
            "gemma3_text",
            {"boi_token": "<l>", "extra_special_tokens": {"image_token": "<i>"}},
        ),
        "T5": (t5, "t5", {"extra_ids": 3, "clean_up_tokenization_spaces": True}),
        "T5, as it is": (t5, "t5", as_it_is),
        "XLM-RoBERTa": (
            xlm,
            "xlm-roberta",
            {"mask_token": {"__type": "AddedToken", "content": "<m>", "lstrip": True}},
        ),
        "BERT": (bert, "bert", {"clean_up_tokenization_spaces": True, "truncation_side": "left"}),
        "BERT, cased": (
            bert,
            "bert",
            {"do_lower_case": False, "strip_accents": True, "tokenize_chinese_chars": False},
        ),
        "BERT, as it is": (
            bert,
            "bert",
            {**as_it_is, "model_input_names": ["input_ids", "token_type_ids", "attention_mask"]},
        ),
        "RoBERTa": (roberta, "roberta", {"add_prefix_space": True}),
        "RoBERTa, as it is": (roberta, "roberta", as_it_is),
        "GPT-2": (roberta, "gpt2", {}),
    }


def parts() -> dict[str, Tokenizer]:
    """The parts and settings that no family above has."""

    def bpe(**chosen: object) -> Tokenizer:
        return trained(models.BPE(unk_token="<unk>"), ["<unk>"], **chosen)

    def whole_bytes(**chosen: object) -> Tokenizer:
        spelt = pre.ByteLevel(add_prefix_space=False, use_regex=False)
        cutter = pre.Sequence([chosen.pop("pre_tokenizer"), pre.Metaspace("¶", split=False), spelt])
        return trained(models.BPE(), [], pre_tokenizer=cutter, decoder=decoders.ByteLevel(), **chosen)

    found = {
        name: whole_bytes(normalizer=getattr(normalizers, name)(), pre_tokenizer=cutter)
        for name, cutter in {
            "NFD": pre.Whitespace(),
            "NFKC": pre.Digits(),
            "NFKD": pre.Digits(individual_digits=True),
            "Lowercase": pre.Punctuation("contiguous"),
            "StripAccents": pre.CharDelimiterSplit("a"),
            "Strip": pre.Split(Regex(r" ?[^(\s|[.,!?…。，、])]+|\h{2}|^\u0020|.$"), "isolated"),
            "Nmt": pre.Split(Regex(r"\d*"), "merged_with_next"),
        }.items()
    }
    for behavior in ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]:
        for invert in [False, True]:
            cutter = pre.Split(Regex(r"[\sae]|(?=,)"), behavior, invert)
            found[f"Split {behavior} {invert}"] = whole_bytes(pre_tokenizer=cutter)
    affixed = models.BPE(unk_token="<unk>", continuing_subword_prefix="##", end_of_word_suffix="</w>")
    stripping = [
        decoders.Fuse(),
        decoders.Replace("  ", "_"),
        decoders.Strip("a", 2, 0),
        decoders.Metaspace(),
    ]
    return found | {
        "affixes": trained(affixed, ["<unk>"], pre_tokenizer=pre.Whitespace(), decoder=decoders.BPEDecoder()),
        "no decoder": bpe(normalizer=normalizers.Replace(Regex("x*"), "-")),
        "dropped characters": trained(models.BPE(), [], decoder=decoders.CTC(word_delimiter_token="e")),
        "after Fuse": bpe(decoder=decoders.Sequence([*stripping, decoders.Replace(Regex("[a-e]+"), ".")])),
        "first only": bpe(
            normalizer=normalizers.Strip(),
            pre_tokenizer=pre.Sequence([pre.Digits(), pre.Metaspace(prepend_scheme="first")]),
            decoder=decoders.Metaspace(prepend_scheme="never"),
        ),
        "Unigram with bytes": trained(
            models.Unigram(),
            ["<unk>"],
            bytes=True,
            pre_tokenizer=pre.Metaspace(),
            decoder=decoders.ByteFallback(),
        ),
        "WordLevel": trained(models.WordLevel(unk_token="<unk>"), ["<unk>"], pre_tokenizer=pre.Whitespace()),
    }


def write_styles(root: str) -> list[str]:
    """Writes a folder for each, and gives their names."""
    plain = {"tokenizer_class": "PreTrainedTokenizerFast"}
    styles = families() | {name: (tokenizer, "llama", plain) for name, tokenizer in parts().items()}
    for name, (tokenizer, model_type, config) in styles.items():
        folder = Path(root, name)
        folder.mkdir()
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return list(styles)
