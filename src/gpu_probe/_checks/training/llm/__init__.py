"""Trains a Llama-style decoder under FSDP, and has the GPUs vote on every step."""
