"""The classification method, as operations on tensors. See docs/method.md and docs/learning.md."""
