"""Has transformers and peft read our exports, checks their logits, and records export.json and peft_adapter/.

    python -m tests.references.record_export PEER_PYTHON [PEER_PYTHON ...]

Each peer is a Python with torch, transformers and peft. All must agree; the last one's values are recorded.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<s>{% endfor %}{{ 'assistant: ' * add_generation_prompt }}"
)


def read_in_peer(root):
    import peft
    import torch
    import transformers

    def load(folder):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values()), report
        return model

    def logits(model):
        return model.eval()(torch.tensor([json.loads((root / "ids.json").read_text())])).logits[0].tolist()

    read = {"versions": {"transformers": transformers.__version__, "peft": peft.__version__}}
    for case in (root / "cases").iterdir():
        adapted = peft.PeftModel.from_pretrained(load(case / "base"), case / "adapter")
        read[case.name] = {"merged": logits(load(case / "merged")), "adapter": logits(adapted)}
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / "chat")
    turn = [{"role": "user", "content": "é !"}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    read["chat"] = {"ids": tokenizer(prompt).input_ids, "stop": load(root / "chat").generation_config.eos_token_id}
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=["k_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(load(root / "cases" / "tied" / "base"), config)
    model.peft_config["default"].base_model_name_or_path = "base"
    model.save_pretrained(root / "peft_adapter", save_embedding_layers=False)
    (root / "read.json").write_text(json.dumps({**read, "peft_adapter": logits(model)}))


def sample(logits):
    return np.round(np.array(logits)[-1, ::16], 5).tolist()


def export_chat_run(root):
    """Trains through a template whose turns end on another token than EOS, and exports to chat/."""
    from paddle_trainers.cli.main import main
    from tests import runs, tiny

    job = {
        "model_name_or_path": tiny.write_model(root / "base"),
        "dataset_name_or_path": tiny.write_data(root / "data"),
    }
    job |= {"do_train": True, "max_steps": 1, "threads": 1, "report_to": "none", "lora": True}
    run = runs.finetune(job, output_dir=root / "run", chat_template=TEMPLATE)
    assert main(["export", str(run), "--to", str(root / "chat")]) == 0
    return root / "chat"


def record(root, peers):
    from tests.references.export_cases import CASES, IDS, export_case, logits

    ours = {name: logits(export_case(name, root / "cases" / name)) for name in CASES}
    export_chat_run(root)
    (root / "ids.json").write_text(json.dumps(IDS))
    recorded = {"read_by": []}
    for peer in peers:
        subprocess.run([peer, __file__, "--in-peer", str(root)], check=True)
        read = json.loads((root / "read.json").read_text())
        gap = max(abs(ours[name] - theirs).max() for name in CASES for theirs in read[name].values())
        print(f"{read['versions']}: the largest gap between logits is {gap:.1e}")
        assert gap < 1e-3 and recorded.setdefault("chat", read["chat"]) == read["chat"]
        recorded["read_by"].append(read["versions"])
    for name in CASES:
        case = root / "cases" / name
        adapter = json.loads((case / "adapter" / "adapter_config.json").read_text())
        recorded[name] = {
            "logits": sample(read[name]["merged"]),
            "config": json.loads((case / "merged" / "config.json").read_text()),
            "adapter_config": {**adapter, "base_model_name_or_path": None},
        }
    (HERE / "export.json").write_text(json.dumps({**recorded, "peft_adapter": sample(read["peft_adapter"])}) + "\n")
    shutil.copytree(root / "peft_adapter", HERE / "peft_adapter", ignore=lambda *_: ["README.md"], dirs_exist_ok=True)


if __name__ == "__main__":
    if sys.argv[1] == "--in-peer":
        read_in_peer(Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            record(Path(scratch), sys.argv[1:])
