"""Label images with a stand-alone classifier's plan. It needs only TensorRT, pycuda and Pillow.

    dop-rt export --labels examples/labels.txt --engine tensorrt --out classifier.plan
    python examples/run_plan.py classifier.plan examples/images

A plan is executable code: load only plans that you built. pip compiles pycuda, which requires the CUDA toolkit and a
C++ compiler.
"""

import json
import sys
from itertools import batched
from pathlib import Path

import numpy as np
import pycuda.autoprimaryctx  # noqa: F401  (makes the first GPU's context current)
import pycuda.driver as cuda
import tensorrt as trt
from standalone import list_images, load_image, print_labels

BATCH_SIZE = 32


def check_result(result: object, action: str) -> None:
    """Exit with an error that names `action` if `result` is falsy, which is how TensorRT reports a failure."""
    if not result:
        sys.exit(f"TensorRT could not {action}")


def compute_scores(context: trt.IExecutionContext, stream: cuda.Stream, images: np.ndarray) -> np.ndarray:
    check_result(context.set_input_shape("images", images.shape), "set the shape of the input 'images'")
    arrays = {name: np.empty(tuple(context.get_tensor_shape(name)), np.float32) for name in ("scores", "embeddings")}
    buffers = {name: cuda.mem_alloc(array.nbytes) for name, array in (arrays | {"images": images}).items()}
    for name, buffer in buffers.items():
        check_result(context.set_tensor_address(name, int(buffer)), f"bind {name!r}")
    cuda.memcpy_htod_async(buffers["images"], images, stream)
    check_result(context.execute_async_v3(stream.handle), "run the plan")
    cuda.memcpy_dtoh_async(arrays["scores"], buffers["scores"], stream)
    stream.synchronize()
    return arrays["scores"]


def main(plan_path: Path, image_path: Path) -> None:
    metadata = json.loads(Path(f"{plan_path}.json").read_text())
    runtime = trt.Runtime(trt.Logger(trt.Logger.ERROR))
    engine = runtime.deserialize_cuda_engine(plan_path.read_bytes())
    check_result(engine, "load the plan; it requires the GPU model and TensorRT version that built it")
    context, stream = engine.create_execution_context(), cuda.Stream()
    check_result(context, "create an execution context")
    for paths in batched(list_images(image_path), BATCH_SIZE):
        images = np.stack([load_image(path, metadata) for path in paths])
        print_labels(list(paths), compute_scores(context, stream, images), metadata)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
