import json
import math
import subprocess
import sys
from pathlib import Path

from tests.data.support import turns, write_rows
from tests.tiny import write_model


def test_an_excel_table_and_tool_calls_train_evaluate_and_predict(tmp_path):
    data, output = tmp_path / "data", tmp_path / "run"
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "clock", "arguments": "{}"}}]}
    write_rows(
        data / "dev.jsonl", [{"messages": turns("你好", "好", "几点", "九点")}, {"messages": [*turns("几点"), call]}]
    )
    rows = "".join(f"问题{number};00{number}\r\n" for number in range(8))
    (data / "train.csv").write_bytes(f"五月导出\r\nSRC;TGT\r\n{rows}".encode("gb18030"))
    (data / "test.csv").write_text("prompt\n天气\n", encoding="utf-16")
    config = {"model_name_or_path": write_model(tmp_path / "model"), "dataset_name_or_path": data, "output_dir": output}
    config |= {"learning_rate": "3e-5", "max_steps": 2, "max_length": 128, "tgt_length": 4, "threads": 1}
    (tmp_path / "run.yaml").write_text("".join(f"{key}: {value}\n" for key, value in config.items()), "utf-8-sig")
    flags = ["--do_train", "--do_eval", "--do_predict", "--eval_with_do_generation", "--zero_padding"]
    script = Path(__file__).parents[2] / "llm/run_finetune.py"
    run = subprocess.run([sys.executable, script, tmp_path / "run.yaml", *flags], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr

    def written(name):
        return [(row["src"], row["tgt"]) for row in map(json.loads, (output / name).read_bytes().splitlines())]

    spelled = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
    assert written("generated_output.json") == [("几点", "九点"), ("几点", spelled)]
    assert written("test_output.json") == [("天气", "")]
    results = json.loads((output / "all_results.json").read_text())
    assert math.isfinite(results["eval_loss"]) and "eval_rouge1" in results and "test_rouge1" not in results
    assert "### Assistant" in json.loads((output / "tokenizer_config.json").read_text())["chat_template"]
