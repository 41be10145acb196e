"""Inference engines, their selection and parity checks, and CUDA graphs."""
