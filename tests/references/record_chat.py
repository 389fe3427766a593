"""Records chat.json: the ids that `transformers` gives SmolLM2's conversations. Needs transformers, not Paddle.

python tests/references/record_chat.py
"""

import json
from pathlib import Path

import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSATIONS = [
    [("user", "What is 12 + 30?"), ("assistant", "42.")],
    [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hi"), ("user", "Hi"), ("assistant", "Hi again")],
    [("user", "今天天气怎么样？"), ("assistant", "今天天气很好 😀")],
    [
        ("user", "Indent this.  "),
        ("assistant", "def f():\n    return {{ 1 }}\n"),
        ("user", "\nWhy?"),
        ("assistant", "So."),
    ],
    [("user", "Time?"), ("assistant", "Looking."), ("tool", '{"hour": 9}'), ("assistant", "It's nine.")],
]

if __name__ == "__main__":
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    def ids(messages, **options):
        return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]

    cases = []
    for conversation in CONVERSATIONS:
        messages = [{"role": role, "content": content} for role, content in conversation]
        prompt = ids(messages[:-1], add_generation_prompt=True)
        cases.append(json.dumps({"messages": messages, "ids": ids(messages), "prompt_ids": prompt}, ensure_ascii=False))
    head = json.dumps({"model": MODEL, "transformers": transformers.__version__})[:-1]
    Path(__file__).with_name("chat.json").write_text(head + ', "cases": [\n' + ",\n".join(cases) + "\n]}\n", "utf-8")
