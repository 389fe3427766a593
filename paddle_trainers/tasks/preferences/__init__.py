"""Tuning on preferences: DPO and its family on pairs of answers, and KTO on single ones."""
