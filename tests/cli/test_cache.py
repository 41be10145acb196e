import json

from tests.results.fakes import read_tree, write_files

KEY = "0123456789abcdef01234567"


def make_manifest(backbone):
    return json.dumps({"backbone": backbone, "tools": {"dop-rt": "0.2.0"}, "files": {"image.safetensors": {}}})


def test_cache_clear_keeps_unrelated_files(run_cli, cli_options, image_directory, empty_cache):
    run_cli("classify", image_directory, *cli_options)
    (empty_cache / "notes.txt").write_text("unrelated")
    assert "image embeddings" in run_cli("cache").stdout
    assert run_cli("cache", "--clear").stdout.split()[1:] == ["empty"]
    assert [path.name for path in empty_cache.rglob("*") if path.is_file()] == ["notes.txt"]


def test_cache_clear_deletes_only_own_files_of_every_version(run_cli, empty_cache):
    cached_paths = [
        "bundles/vit_b16/image.safetensors",
        f"bundles/ViT-B-32_w.pt-{KEY}/image.safetensors",
        "bundles/.vit_b16.dop-rt-partial/image.safetensors",
        f"derived/{KEY}/a.onnx/a.onnx",
        f"derived/{KEY}-3/a.onnx/checksums.json",
        f"derived/copy-{KEY}/a.onnx",
        "derived/NVIDIA-H100.sm90.tensorrt-10.1.timings",
        "compiled/inductor/fxgraph/a",
        f"compiled/triton/{'A' * 52}/kernel.cubin",
        "features/store.sqlite-wal",
        "prompts/store.sqlite",
        f"banks/{KEY}.int8.safetensors",
        "evals/outcomes.sqlite",
        f"checks/.{KEY}.{'a' * 32}",
    ]
    cached_files = dict.fromkeys(cached_paths, "cached") | {
        "bundles/vit_b16/manifest.json": make_manifest("vit_b16"),
        f"bundles/ViT-B-32_w.pt-{KEY}/manifest.json": make_manifest("ViT-B-32:w.pt"),
    }
    directories = ("bundles/vit_b16", "derived", "compiled/triton/model", "features", "prompts/x", "evals", "checks")
    user_files = {f"{directory}/notes.txt": "user file" for directory in directories} | {
        "bundles/production/manifest.json": make_manifest("vit_b16"),
        "bundles/production/image.safetensors": "exported by the user",
        "bundles/extension/manifest.json": "[]",
    }
    write_files({empty_cache / path: text for path, text in (cached_files | user_files).items()})
    assert "torch.compile" in run_cli("cache").stdout
    assert run_cli("cache", "--clear").stdout.split()[1:] == ["empty"]
    assert read_tree(empty_cache) == user_files
