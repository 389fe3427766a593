"""llama.cpp's own benchmark of decoding, on the same Llama in Q8_0. Runs in the peer's environment.

It feeds random tokens and picks none, so its file needs no tokenizer.
"""

import json
import resource
import subprocess
from pathlib import Path

import gguf
from protocol import SPEC, finish
from safetensors import safe_open

Q8_0 = gguf.GGMLQuantizationType.Q8_0


def write_gguf(folder, path):
    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    with safe_open(folder / "model.safetensors", "pt") as weights:
        for name in sorted(weights.keys()):
            own_name = names.get_name(name, try_suffixes=[".weight"])
            array = weights.get_tensor(name).float().numpy()
            if array.ndim == 1:
                writer.add_tensor(own_name, array)
            else:
                writer.add_tensor(own_name, gguf.quantize(array, Q8_0), raw_dtype=Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


model = Path(SPEC["output"]).with_name("q8_0.gguf")
if not model.exists():
    write_gguf(Path(SPEC["model"]), model)
flags = {
    "-m": model,
    "-p": 0,
    "-n": SPEC["new_tokens"],
    "-r": len(SPEC["prompts"]),
    "-t": SPEC["threads"],
    "-o": "json",
}
flags["-fa"] = int("flash" in SPEC["options"])
command = [SPEC["llama_bench"], *(str(word) for pair in flags.items() for word in pair)]
(result,) = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
peak_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
finish(seconds=sum(result["samples_ns"]) / 1e9, peak_mb=peak_mb)
