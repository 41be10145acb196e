"""The inference pipeline, and the model runner that executes it on a device."""
