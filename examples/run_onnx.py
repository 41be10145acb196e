"""Label images with a stand-alone classifier. It needs only ONNX Runtime and Pillow.

dop-rt export --labels examples/labels.txt --out classifier.onnx
python examples/run_onnx.py classifier.onnx examples/images
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from standalone import list_images, load_image, print_labels


def main(model_path: Path, image_path: Path) -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read on import
    import onnxruntime as ort

    paths, core_count = list_images(image_path), os.cpu_count() or 1
    options = ort.SessionOptions()
    options.intra_op_num_threads = max(1, core_count // max(1, len(paths)))  # one image per core is fastest
    session = ort.InferenceSession(model_path, options, ["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map

    def compute_scores(path: Path):
        return session.run(["scores"], {"images": load_image(path, metadata)[None]})[0]

    with ThreadPoolExecutor(core_count) as executor:
        for path, scores in zip(paths, executor.map(compute_scores, paths), strict=True):
            print_labels([path], scores, metadata)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
