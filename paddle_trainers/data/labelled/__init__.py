"""Rows with a label, for classification, reranking, embedding and span QA."""
