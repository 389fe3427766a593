"""Has the `adapters` library write adapters, fusions and heads to adapters/, and records its outputs with them.

python -m tests.references.record_adapters    # in an environment of its own: pip install torch adapters==1.3.0
"""

import copy
import json
import shutil
import tempfile

import adapters
import torch
from adapters.composition import Fuse, Stack

from tests.references import adapter_cases as cases


def _randomise(model):
    """Large weights everywhere, so that a wrong formula shows."""
    for name, parameter in model.named_parameters():
        if any(word in name for word in (".adapters.", ".loras.", "adapter_fusion_layer", "heads.")):
            parameter.data += 0.2 * torch.randn_like(parameter)


def _states(model, kind, setup):
    """The first numbers of each token's final state, and a fusion's attention at its first site."""
    model.set_active_adapters(setup)
    inputs = {key: torch.tensor(value) for key, value in cases.batch(kind).items()}
    result = model.base_model(**inputs, output_adapter_fusion_attentions=True)
    recorded = {"states": result.last_hidden_state[..., :4].double().round(decimals=5).tolist()}
    if isinstance(setup, Fuse):
        sites = result.adapter_fusion_attentions[setup.name][0]
        recorded["attention"] = sites["output_adapter"].astype(float).round(5).tolist()
    return recorded


def record(kind, base):
    torch.manual_seed(0)
    model = adapters.AutoAdapterModel.from_pretrained(base)
    folder = cases.FOLDER / kind
    for head in list(model.heads):
        model.delete_head(head)
    for name, (preset, options) in cases.adapters_for(kind).items():
        model.add_adapter(name, adapters.AdapterConfig.load(preset, **options))
    for name, preset in cases.fusions_for(kind).items():
        model.add_adapter_fusion(Fuse(*name.split(",")), preset)
    heads = dict(zip(cases.adapters_for(kind), cases.heads_for(kind), strict=False))
    for name, head in heads.items():
        getattr(model, f"add_{cases.HEADS[head][0]}_head")(name, **cases.HEADS[head][1])
    _randomise(model.eval())
    setups = {name: name for name in cases.adapters_for(kind)} | {"stack": Stack(*cases.STACK)}
    setups |= {name: Fuse(*name.split(",")) for name in cases.fusions_for(kind)}
    recorded = {name: _states(model, kind, setup) for name, setup in setups.items()}
    folder.mkdir(parents=True)
    for module in list(model.modules()):
        if hasattr(module, "adapter_norm_before"):  # stored under two names, which safetensors refuses
            module.adapter_norm_before = copy.deepcopy(module.adapter_norm_before)
    for name in cases.adapters_for(kind):
        model.save_adapter(folder / name, name, with_head=name in heads, use_safetensors=True)
    for name in cases.fusions_for(kind):
        model.save_adapter_fusion(folder / name, name, use_safetensors=True)
    for name, head in heads.items():
        model.set_active_adapters(name)
        result = model(**{key: torch.tensor(value) for key, value in cases.batch(kind).items()})
        logits = torch.stack([result.start_logits, result.end_logits], -1) if head == "span" else result.logits
        recorded[name]["head"] = logits.double().round(decimals=5).tolist()
    return recorded


if __name__ == "__main__":
    shutil.rmtree(cases.FOLDER, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        outputs = {kind: record(kind, write(f"{scratch}/{kind}")) for kind, write in cases.MODELS.items()}
    (cases.FOLDER / "outputs.json").write_text(json.dumps({"adapters": adapters.__version__, **outputs}) + "\n")
    for path in cases.FOLDER.rglob("*_config.json"):
        path.write_text(json.dumps({**json.loads(path.read_text()), "model_name": "tiny"}) + "\n")
