from tests.helpers import parse_rows


def test_export_to_cache_sets_default_backbone(run_cli, clip_checkpoint, image_directory, empty_cache):
    export_result = run_cli("export", "--backbone", clip_checkpoint, "--engine=torch", "--device=cpu")
    assert "cosine" in export_result.stderr
    assert "is now the default" in export_result.stderr

    classify_result = run_cli("classify", image_directory, "--engine=torch", "--label=a", "--label=b", "--format=jsonl")
    assert len(parse_rows(classify_result.stdout)) == 12
    assert "exporting" not in classify_result.stderr
    assert "weights.safetensors: intact" in run_cli("doctor").stdout
