"""A tiny random T5, Flan-T5 and BART, as Hugging Face folders. Imports no Paddle."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

PAD, EOS, BOS, VOCABULARY, WIDTH = 0, 1, 2, 259, 32
_COMMON = {"vocab_size": VOCABULARY, "d_model": WIDTH, "pad_token_id": PAD, "eos_token_id": EOS}
_T5 = {"model_type": "t5", "d_kv": 16, "d_ff": 40, "num_layers": 2, "num_heads": 3, "dropout_rate": 0.0}
CONFIGS = {
    "t5": {**_COMMON, **_T5, "decoder_start_token_id": PAD},
    "flan": {
        **_COMMON,
        **_T5,
        "decoder_start_token_id": PAD,
        "num_decoder_layers": 1,
        "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": False,
    },
    "bart": {
        **_COMMON,
        "model_type": "bart",
        **{"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 40},
        **{"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 24},
        **{"max_position_embeddings": 160, "scale_embedding": True, "dropout": 0.0, "bos_token_id": BOS},
        **{"decoder_start_token_id": EOS, "forced_bos_token_id": BOS, "forced_eos_token_id": EOS},
    },
}


def write_tokenizer(folder, kind):
    """One token a byte. T5's texts end with </s>, and BART's also start with <s>."""
    special = ["<pad>", "</s>", "<s>"]
    vocabulary = {token: i for i, token in enumerate([*special, *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    layout = "<s> $A </s>" if kind == "bart" else "$A </s>"
    tokenizer.post_processor = processors.TemplateProcessing(layout, special_tokens=[("</s>", EOS), ("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "pad_token": "<pad>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _t5_shapes(config):
    inner, wide = config["d_kv"] * config["num_heads"], config["d_ff"]
    shapes = {"shared.weight": (VOCABULARY, WIDTH)}
    if not config.get("tie_word_embeddings", True):
        shapes["lm_head.weight"] = (VOCABULARY, WIDTH)
    attention = {"q": (inner, WIDTH), "k": (inner, WIDTH), "v": (inner, WIDTH), "o": (WIDTH, inner)}
    feed = dict.fromkeys(["wi_0", "wi_1"] if "feed_forward_proj" in config else ["wi"], (wide, WIDTH))
    for stack, count in {"encoder": 2, "decoder": config.get("num_decoder_layers", 2)}.items():
        parts = {"SelfAttention": attention, **({"EncDecAttention": attention} if stack == "decoder" else {})}
        parts["DenseReluDense"] = {**feed, "wo": (WIDTH, wide)}
        shapes[f"{stack}.final_layer_norm.weight"] = (WIDTH,)
        shapes[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"] = (32, config["num_heads"])
        for block in range(count):
            for number, (part, linears) in enumerate(parts.items()):
                prefix = f"{stack}.block.{block}.layer.{number}"
                shapes[f"{prefix}.layer_norm.weight"] = (WIDTH,)
                shapes |= {f"{prefix}.{part}.{name}.weight": shape for name, shape in linears.items()}
    return shapes


def _bart_shapes(config):
    shapes = {"model.shared.weight": (VOCABULARY, WIDTH), "final_logits_bias": (1, VOCABULARY)}
    for stack in ("encoder", "decoder"):
        wide, layers = config[f"{stack}_ffn_dim"], {"layernorm_embedding": (WIDTH,)}
        shapes[f"model.{stack}.embed_positions.weight"] = (config["max_position_embeddings"] + 2, WIDTH)
        for block in range(config[f"{stack}_layers"]):
            own = {"fc1": (wide, WIDTH), "fc2": (WIDTH, wide), "final_layer_norm": (WIDTH,)}
            for part in ["self_attn", "encoder_attn"][: 1 + (stack == "decoder")]:
                own |= {f"{part}.{name}_proj": (WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
                own[f"{part}_layer_norm"] = (WIDTH,)
            layers |= {f"layers.{block}.{name}": shape for name, shape in own.items()}
        for name, shape in layers.items():
            shapes |= {f"model.{stack}.{name}.weight": shape, f"model.{stack}.{name}.bias": shape[:1]}
    return shapes


def random_weights(kind):
    """In the names and shapes of transformers."""
    random, shapes = np.random.RandomState(0), (_bart_shapes if kind == "bart" else _t5_shapes)(CONFIGS[kind])
    sizes = {name: 1.0 if "relative" in name else 0.25 for name in shapes}
    return {
        name: (random.normal(size=shape) * sizes[name] + ("norm" in name and "weight" in name)).astype("float32")
        for name, shape in shapes.items()
    }


def write_model(folder, kind, **changes):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({**CONFIGS[kind], **changes}))
    save_file(random_weights(kind), str(folder / "model.safetensors"), metadata={"format": "pt"})
    write_tokenizer(folder, kind)
    return folder


def token_rows(lengths=((150, 4), (3, 140), (9, 1), (20, 17)), seed=0):
    """Rows with these source and target lengths. The default ones reach T5's last bucket of distances."""
    random = np.random.RandomState(seed)

    def text(length):
        return [*random.randint(3, VOCABULARY, length - 1).tolist(), EOS]

    return [{"input_ids": text(source), "labels": text(target)} for source, target in lengths]


PROMPTS = [row["input_ids"] for row in token_rows([(length, 1) for length in (3, 40, 11, 2, 25, 7)], seed=1)]
# Many tokens stop a text, so that a random model's texts end at all lengths.
STOP_IDS = list(range(1, VOCABULARY, 6))
SEARCHES = [
    {"num_beams": 1},
    {"num_beams": 1, "min_new_tokens": 6, "no_repeat_ngram_size": 2},
    {"num_beams": 4},
    {"num_beams": 3, "length_penalty": 2.0, "no_repeat_ngram_size": 3},
    {"num_beams": 2, "length_penalty": 0.0, "min_new_tokens": 5},
    {"num_beams": 5, "length_penalty": -0.5, "min_new_tokens": 3, "no_repeat_ngram_size": 1},
]
NEW_TOKENS = 14
