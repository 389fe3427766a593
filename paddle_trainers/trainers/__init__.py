"""One base on PaddleNLP's Trainer, and a thin class per job."""
