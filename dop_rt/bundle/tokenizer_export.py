"""Export a model's tokenizer as one file for the `tokenizers` library. Its padding settings store the pad token."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors

from dop_rt.bundle.hub import download_file
from dop_rt.errors import BundleError, format_error

_CLIP_WORD_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"  # CLIP's pre-tokenization, before BPE


def _build_clip_tokenizer() -> Tokenizer:
    """Convert open_clip's `SimpleTokenizer`."""
    from open_clip import SimpleTokenizer

    reference = SimpleTokenizer()
    tokenizer = Tokenizer(models.BPE(reference.encoder, list(reference.bpe_ranks), end_of_word_suffix="</w>"))
    word_splitter = pre_tokenizers.Split(Regex(_CLIP_WORD_PATTERN), "removed", invert=True)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([word_splitter, pre_tokenizers.ByteLevel(False, use_regex=False)])
    start_token, end_token = reference.decoder[reference.sot_token_id], reference.decoder[reference.eot_token_id]
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{start_token} $A {end_token}",
        special_tokens=[(start_token, reference.sot_token_id), (end_token, reference.eot_token_id)],
    )
    tokenizer.enable_padding(pad_id=0)
    return tokenizer


def _load_pretrained_tokenizer(name_or_path: str) -> Tokenizer:
    """Load the tokenizer in a Hugging Face Hub repository or a local directory."""
    tokenizer_path, config_path = (
        Path(name_or_path, file_name) if Path(name_or_path).is_dir() else download_file(name_or_path, [file_name])
        for file_name in ("tokenizer.json", "tokenizer_config.json")
    )
    try:
        tokenizer = Tokenizer.from_file(str(tokenizer_path))
        tokenizer_config = json.loads(config_path.read_bytes())
    except Exception as error:
        hint = f"check the files in {tokenizer_path.parent}, or use --bundle"
        raise BundleError(f"cannot load the tokenizer {name_or_path} ({format_error(error)}); {hint}") from error
    pad_token = tokenizer_config.get("pad_token", "[PAD]")  # BERT's configuration omits it
    if not isinstance(pad_token, str):
        pad_token = pad_token["content"]
    tokenizer.no_truncation()
    tokenizer.enable_padding(pad_id=tokenizer.token_to_id(pad_token) or 0)
    return tokenizer


def write_tokenizer(text_config: Mapping[str, Any], path: Path) -> None:
    """Write a model's tokenizer to `path`.

    Args:
        text_config: open_clip's `text_cfg`. Without an `hf_tokenizer_name`, the tokenizer is CLIP's BPE.
        path: The output JSON file.

    Raises:
        BundleError: The tokenizer cannot be downloaded or parsed.
    """
    name_or_path = text_config.get("hf_tokenizer_name")
    tokenizer = _load_pretrained_tokenizer(name_or_path) if name_or_path else _build_clip_tokenizer()
    tokenizer.save(str(path), pretty=False)
