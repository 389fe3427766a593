"""Runs the jobs that are measured."""
