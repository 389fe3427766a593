"""Benchmark records, reports and the regression gate."""
