"""A tiny random BERT, toy clients, and a transport that records and disturbs."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from tokenizers import BertWordPieceTokenizer

from paddle_trainers.cli.federate import parse
from paddle_trainers.federated.client.handler import Client
from paddle_trainers.federated.in_process import InProcessTransport
from paddle_trainers.federated.server.run import run_federation
from tests import tiny

COLOURS = ["red", "green", "blue"]
THINGS = ["pub", "river", "hill", "door", "boat"]
SPECIAL = ["[PAD]", "[unused0]", "[unused1]", "[unused2]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
TOKENS = [*SPECIAL, *COLOURS, *THINGS, "the", "is", "by", "what", "old", ".", "?", "3", "5"]
BEGIN = 1
END = 2
SEPARATOR = 3
MASK = 7
TASKS = {"paint": "classification", "asker": "span_qa", "writer": "seq2seq"}


def write_model(folder, width=16, layers=2, dropout=0.1, seed=0):
    from paddle_trainers import load_model
    from paddle_trainers.checkpoint.export import write_transformers
    from paddle_trainers.models.tensors import assign

    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": "bert",
        "vocab_size": len(TOKENS),
        "hidden_size": width,
        "intermediate_size": width + 4,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "max_position_embeddings": 48,
        "layer_norm_eps": 1e-3,
        "hidden_dropout_prob": dropout,
        "attention_probs_dropout_prob": dropout,
    }
    (folder / "config.json").write_text(json.dumps(config))
    model = load_model(folder, pretrained=False)
    random = np.random.RandomState(seed)
    for name, tensor in model.state_dict().items():
        assign(tensor, random.normal(0, 0.2, tensor.shape) + ("norm" in name and "weight" in name))
    write_transformers(model, folder)
    BertWordPieceTokenizer({token: number for number, token in enumerate(TOKENS)}).save(str(folder / "tokenizer.json"))
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
    (folder / "tokenizer_config.json").write_text(json.dumps(roles))
    return folder


def rows(task, count, start):
    """No two are alike. The texts hold line breaks of several kinds."""
    made = []
    for number in range(start, start + count):
        colour = COLOURS[number % 3]
        thing = THINGS[number % 5]
        place = THINGS[number // 5 % 5]
        text = f"{'the old door.' * (number % 2)}\nthe {thing} is {colour}\u2028by the {place}."
        made.append(
            {
                "classification": {"text": text, "label": colour},
                "span_qa": {"question": f"what is\rthe {thing}?", "context": text, "answers": [colour]},
                "seq2seq": {"src": text, "tgt": f"{colour}\n{thing}"},
            }[task]
        )
    return made


def write_clients(folder, tasks=TASKS):
    clients = []
    for name, task in tasks.items():
        data = tiny.write_data(folder / name, rows(task, 11, 0), rows(task, 5, 11), rows(task, 3, 16))
        own = {"tgt_length": 6, "num_beams": 2} if task == "seq2seq" else {}
        clients.append({"name": name, "task": task, "dataset_name_or_path": str(data), **own})
    return clients


def write_config(settings, **changes):
    """A change to None removes the key."""
    settings = {key: value for key, value in {**settings, **changes}.items() if value is not None}
    path = Path(f"{settings['output_dir']}.json")
    path.write_text(json.dumps(settings, default=str))
    return str(path)


class Wire(InProcessTransport):
    """Keeps each (client, request, reply). `disturb` takes those three, and may return another reply or raise."""

    def __init__(self, federation, disturb=None, fresh=False):
        def handler(name):
            kept = Client(federation, name)
            return lambda request: (Client(federation, name) if fresh else kept).handle(request)

        super().__init__({name: handler(name) for name in federation.clients})
        self.disturb = disturb or (lambda *_: None)
        self.log = []

    def exchange(self, requests):
        replies = {}
        for name, request in requests.items():
            reply = super().exchange({name: request})[name]
            replies[name] = self.disturb(name, request, reply) or reply
            self.log.append((name, request, replies[name]))
        return replies

    def find(self, action, stage, number):
        """The requests and the replies of one exchange, by client."""
        found = [entry for entry in self.log if at(entry[1], action, stage, number)]
        return {name: request for name, request, _ in found}, {name: reply for name, _, reply in found}


def at(request, action, stage, number):
    return [request.values.get(key) for key in ("action", "stage", "round")] == [action, stage, number]


def federate(settings, disturb=None, fresh=False, **changes):
    """Returns the wire, with the run's folder as `output`."""
    federation = parse([write_config(settings, **changes)])
    wire = Wire(federation, disturb, fresh)
    wire.output = Path(federation.run.output_dir)
    run_federation(federation, wire)
    return wire


def server_models(output):
    (checkpoint,) = output.glob("checkpoint-*")
    return {path.stem: load_file(str(path)) for path in checkpoint.glob("*.safetensors")}


def final_weights(output):
    """Each client's files, as bytes."""
    return {str(path.relative_to(output)): path.read_bytes() for path in output.glob("clients/*/model/*.safetensors")}
