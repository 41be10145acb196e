"""An HTTP server for Hugging Face's zero-shot image classification protocol and OpenAI's embeddings API."""
