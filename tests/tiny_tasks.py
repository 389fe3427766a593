"""Tiny random models with heads, as transformers stores them, and toy rows for each task. Imports no Paddle."""

import json
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests import tiny

WIDTH = 32
COLOURS, THINGS = ["red", "green", "blue"], ["pub", "river", "hill", "door", "boat"]
_WORDS = [*COLOURS, *THINGS, "the", "is", "by", "what", "colour", "old"]
_SIGNS = string.ascii_lowercase + string.digits + ".?"
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *_WORDS, *_SIGNS, *(f"##{sign}" for sign in _SIGNS)]
CONFIG = {
    "model_type": "bert",
    "vocab_size": len(VOCABULARY),
    "hidden_size": WIDTH,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "type_vocab_size": 2,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-3,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
    "pad_token_id": 0,
    "use_cache": True,
}


def write_tokenizer(folder):
    tokenizer = Tokenizer(models.WordPiece({token: i for i, token in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.save(str(folder / "tokenizer.json"))
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep")}
    (folder / "tokenizer_config.json").write_text(json.dumps(roles))


def _drawn(shapes, seed):
    random = np.random.RandomState(seed)
    return {k: (random.normal(size=v) * 0.15 + k.endswith("Norm.weight")).astype("float32") for k, v in shapes.items()}


def _with_biases(layers):
    return {f"{k}.{part}": v[:end] for k, v in layers.items() for part, end in (("weight", 2), ("bias", 1))}


def _save(folder, weights):
    save_file(weights, str(folder / "model.safetensors"), metadata={"format": "pt"})


def write_encoder(folder, architecture="BertModel", outputs=2, **changes):
    folder, config = Path(folder), {**CONFIG, "architectures": [architecture], **changes}
    folder.mkdir(parents=True, exist_ok=True)
    square, inner, is_bert = (WIDTH, WIDTH), config["intermediate_size"], config["model_type"] == "bert"
    layers = {"embeddings.LayerNorm": (WIDTH,)}
    for number in range(config["num_hidden_layers"]):
        layer = {f"attention.{name}": square for name in ("self.query", "self.key", "self.value", "output.dense")}
        layer |= {"intermediate.dense": (inner, WIDTH), "output.dense": (WIDTH, inner)}
        layer |= {"attention.output.LayerNorm": (WIDTH,), "output.LayerNorm": (WIDTH,)}
        layers |= {f"encoder.layer.{number}.{name}": shape for name, shape in layer.items()}
    head = {"qa_outputs": (2, WIDTH)} if "Question" in architecture else {}
    head = {"classifier": (1, WIDTH)} if "Choice" in architecture else head
    if "Classification" in architecture:
        config.setdefault("id2label", {str(number): f"LABEL_{number}" for number in range(outputs)})
        last = (outputs, WIDTH)
        head = {"classifier": last} if is_bert else {"classifier.dense": square, "classifier.out_proj": last}
    if ("classifier" in head and "Token" not in architecture) or not head:
        layers["pooler.dense"] = square
    tables = {"word": "vocab_size", "position": "max_position_embeddings", "token_type": "type_vocab_size"}
    shapes = _with_biases(layers) | {f"embeddings.{k}_embeddings.weight": (config[v], WIDTH) for k, v in tables.items()}
    prefix = "" if not head else "bert." if is_bert else "roberta."
    _save(folder, _drawn({prefix + name: shape for name, shape in shapes.items()} | _with_biases(head), 0))
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


def write_decoder(folder, architecture, outputs=2, **changes):
    labels = {"id2label": {str(number): f"LABEL_{number}" for number in range(outputs)}}
    folder = tiny.write_model(folder, architectures=[architecture], pad_token_id=0, **labels, **changes)
    weights, width = load_file(str(folder / "model.safetensors")), tiny.CONFIG["hidden_size"]
    weights.pop("lm_head.weight", None)
    if "Question" in architecture:
        prefix = "model" if "Mistral" in architecture else "transformer"
        weights = {name.replace("model", prefix): value for name, value in weights.items()}
        weights |= _drawn(_with_biases({"qa_outputs": (2, width)}), 1)
    elif "Token" in architecture:
        weights |= _drawn(_with_biases({"score": (outputs, width)}), 1)
    elif "Sequence" in architecture:
        weights |= _drawn({"score.weight": (outputs, width)}, 1)
    else:
        weights = {name.removeprefix("model."): value for name, value in weights.items()}
    _save(folder, weights)
    return folder


def write_pooling(folder, mode):
    (folder / "1_Pooling").mkdir()
    (folder / "modules.json").write_text("[]")
    (folder / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{mode}": True, "pooling_mode_x": False}))
    return folder


def _row(kind, random):
    colour, other = random.choice(COLOURS, 2).tolist()
    thing, *places = random.choice(THINGS, random.randint(2, 6), replace=False).tolist()
    text = f"the {thing} is {colour}" + "".join(f" by the {place}" for place in places)
    if kind == "question":
        context = f"{'the old door. ' * random.randint(4)}{text}."
        answers = [{"text": colour, "answer_start": context.index(colour)}]
        return {"question": f"what colour is the {thing}?", "context": context, "answers": answers}
    unlike = [f"{name} {place}" for name in COLOURS if name != colour for place in places]
    return {
        "single_label": {"text": text, "label": colour},
        "multi_label": {"text": f"{text} {other}", "label": sorted({colour, other})},
        "regression": {"text_a": text, "text_b": other, "score": len(places) / 4},
        "pair": {"text_a": text, "text_b": other, "score": int(colour == other)},
        "group": {"query": text, "positives": [colour, f"{colour} {thing}"][: len(places)], "negatives": unlike},
    }[kind]


def rows(kind, count, seed=0):
    random = np.random.RandomState(seed)
    return [_row(kind, random) for _ in range(count)]


def write_data(folder, kind, train=11, dev=5, test=3):
    splits = {"train": train, "dev": dev, "test": test}.items()
    made = {name: rows(kind, n, seed) if isinstance(n, int) else n for seed, (name, n) in enumerate(splits)}
    return tiny.write_data(folder, **made)
