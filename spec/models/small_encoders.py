"""Small random encoders of text, images and sound, saved by transformers, and what it computes with them."""

import re

import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

SIZES = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, layer_norm_eps=1e-3)
BERT = dict(SIZES, vocab_size=50, intermediate_size=24, max_position_embeddings=14)
DISTILBERT = dict(vocab_size=50, dim=16, n_layers=2, n_heads=2, hidden_dim=24, max_position_embeddings=14)
VIT = dict(SIZES, intermediate_size=24, image_size=16, patch_size=4)
DINOV2 = dict(SIZES, image_size=16, patch_size=4, mlp_ratio=2)
WHISPER = dict(
    vocab_size=50,
    d_model=16,
    num_mel_bins=6,
    encoder_layers=2,
    decoder_layers=2,
    encoder_attention_heads=2,
    decoder_attention_heads=4,
    encoder_ffn_dim=24,
    decoder_ffn_dim=20,
    max_source_positions=10,
    max_target_positions=14,
    pad_token_id=1,
    bos_token_id=1,
    eos_token_id=1,
    decoder_start_token_id=2,
    begin_suppress_tokens=[],
)

HEADS = {
    "Model": {},
    "ForSequenceClassification": dict(num_labels=3),
    "ForTokenClassification": dict(num_labels=5),
    "ForQuestionAnswering": {},
    "ForMaskedLM": {},
}
FAMILIES = dict(Bert=BERT, DistilBert=DISTILBERT, Roberta=BERT, XLMRoberta=BERT)

# The first word of each name is the class.
CONFIGS = {
    **{name + head: sizes | more for name, sizes in FAMILIES.items() for head, more in HEADS.items()},
    "BertForPreTraining": BERT,
    "BertForMaskedLM untied, with relu": dict(BERT, tie_word_embeddings=False, hidden_act="relu"),
    "RobertaForMaskedLM untied, with relu": dict(BERT, tie_word_embeddings=False, hidden_act="relu"),
    "DistilBertForMaskedLM untied, with relu": dict(DISTILBERT, tie_word_embeddings=False, activation="relu"),
    "ViTModel": dict(VIT, pooler_output_size=5),
    "ViTForImageClassification": dict(VIT, num_labels=3, qkv_bias=False, hidden_act="quick_gelu"),
    "Dinov2Model": DINOV2,
    "Dinov2Model with SwiGLU": dict(DINOV2, use_swiglu_ffn=True, use_mask_token=False),
    "Dinov2ForImageClassification": dict(DINOV2, num_labels=3),
    "WhisperModel": WHISPER,
    "WhisperForConditionalGeneration": WHISPER,
    "WhisperForConditionalGeneration untied": dict(WHISPER, tie_word_embeddings=False, scale_embedding=True),
}
RESULTS = ["logits", "start_logits", "end_logits", "prediction_logits", "seq_relationship_logits"]


def make(name, settings, spread=0.3):
    """A model in which no weight has a starting value of 0 or 1, behind which a fault could hide."""
    torch.manual_seed(1)
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * spread)
    return model


def outputs(model, x, options):
    """Ids arrive counting from 1."""
    options = {key: value - 1 if key.endswith("_ids") else value for key, value in dict(options).items()}
    result = model(x if x.is_floating_point() else x - 1, **options)
    return [result[key] for key in RESULTS if key in result] or [result.last_hidden_state], result


def dinov2_key(key):
    """Earlier versions of transformers 5 keep the names that DINOv2's attention has in files."""
    return re.sub(r"attention\.attention\.(.)\w+", r"attention.\1_proj", key).replace(
        "output.dense", "o_proj"
    )


def write(name, folder, calls):
    model = make(name.split()[0], CONFIGS[name])
    model.save_pretrained(folder)
    first, whole = outputs(model, *calls[0])
    first[0].sin().sum().backward()
    current = dinov2_key if name.startswith("Dinov2") else str
    parameters = [(current(key), value) for key, value in model.named_parameters(remove_duplicate=False)]
    return dict(
        keys=sorted(map(current, model.state_dict())),
        outputs=[outputs(model, *call)[0] for call in calls],
        pooled=whole.get("pooler_output"),
        grads={key: value.grad for key, value in parameters if value.grad is not None},
    )


def reopened(name, folder, call):
    model, report = getattr(transformers, name.split()[0]).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return outputs(model, *call)[0]
