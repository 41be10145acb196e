"""Compare methods on labelled images. `evaluator.evaluate_dataset` is the entry point."""
