"""Compile every kernel launch for the CUDA compute capability in argv[1], and print each kernel's name."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from dop_kernels import adamw_kernel, augment_kernel, entropy_kernel
from dop_kernels.augment import InputFormat


def compile_launch(kernel, *args, **_):
    """Replace `JITFunction.run`: compile `kernel` for `args` without launching it, so that no GPU is needed."""
    arguments = dict(zip(kernel.arg_names, args, strict=True))
    constexprs = {
        parameter.name: arguments[parameter.name]
        for parameter in kernel.params
        if parameter.is_constexpr or arguments[parameter.name] is None
    }
    signature = {name: "constexpr" if name in constexprs else mangle_type(value) for name, value in arguments.items()}
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    compiled = triton.compile(ASTSource(kernel, signature, constexprs), target=target)
    assert compiled.asm["cubin"]
    print(kernel.__name__)


JITFunction.run = compile_launch
views, classes, tokens = torch.zeros(2, 8, 512), torch.zeros(2, 7, 512), torch.zeros(2, 512)
adamw_kernel.apply_adamw_step(tokens, tokens, torch.zeros(2, 2, 512), 1, 5e-3)
entropy_kernel.select_confident_views(views, classes, 4, 100.0)
entropy_kernel.compute_mean_entropy(views, classes, 100.0)
pixels, images, crops = torch.zeros(3, dtype=torch.uint8), torch.zeros(1, 3, dtype=torch.int64), torch.zeros(1, 6)
for dtype in (torch.float16, torch.bfloat16, torch.float32):
    augment_kernel.render_views(pixels, images, crops, InputFormat(224, [0.5] * 3, [0.5] * 3, dtype))
