"""One base on PaddleNLP's Trainer, and the public trainers directly on it. Start with llama.py."""
