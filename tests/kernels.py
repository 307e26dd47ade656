"""Compiles each operation's and each model's Triton kernels for a GPU, which takes none: kernels.py 90"""

import re
import sys

import models
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from partita.dense.gpu import launch
from partita.engine import Problem
from partita.engine.gpu.launch import kernel
from partita.engine.gpu.plan import plan
from partita.engine.request import Operation
from partita.logic import evaluation
from partita.structs import factored_chain, linear_chain


def kernels(program, operation, sizes, spare=1):
    sizes = tuple((name, sizes.get(name, 4)) for name in program.dimensions)
    variant = plan(program, operation, True, sizes, spare).variants[0]
    yield kernel(variant, False)
    if operation.traces:
        yield kernel(variant._replace(team=False), True)


def every_kind_of_instruction():
    """Sums, maxima and traces, and the barrier of a team of blocks."""
    yield from kernels(linear_chain._PROGRAM, Operation.LOG_PARTITION, {"labels": 100}, spare=100)
    yield from kernels(linear_chain._PROGRAM, Operation.MAX_MARGINALS, {})
    yield from kernels(evaluation.LOGIC, Operation.SAMPLE, {})


def every_kernel():
    yield from every_kind_of_instruction()
    for operation in Operation:
        yield from kernels(linear_chain._PROGRAM, operation, {})
    problems = [getattr(models.build(name), "_problem", None) for name in models.MODELS]
    programs = [problem.program for problem in problems if type(problem) is Problem]
    for program in dict.fromkeys([*programs, factored_chain._LIKELIHOOD, evaluation.LOGIC]):
        # Each axis with lanes is a dimension of a tile, and a grammar's many take half a minute to compile.
        yield from kernels(
            program, Operation.LOG_PARTITION, {"NT": 1, "T": 1, "R": 1} if "cfg" in program.name else {}
        )
    yield from kernels(linear_chain._PROGRAM, Operation.BEST, {"edges": 100_000, "labels": 4}, spare=100)


def dense_binaries(target):
    chart = launch.Chart(*["*i32"] * 5, "*i64", "*i64", *["*fp32"] * 3, "*i64", "*fp32", "i32", "i32")
    types = {"chart": chart, "signals": "*i32", "codes": "*i64", "exponents": "*fp64"}
    types |= dict.fromkeys(["values", "cotangents"], "*fp32")
    for function in (launch.forward, launch.reverse, launch.matrix_gradients):
        for is_complex in (False, True):
            constants = {"ROWS": launch.ROWS, "UNITS": 16, "COMPLEX": is_complex, "KRONECKER": is_complex}
            signature = {
                n: "constexpr" if n in constants else types.get(n, "i32") for n in function.arg_names
            }
            yield triton.compile(ASTSource(function, signature, constants), target, launch.OPTIONS)


if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    chosen = every_kernel() if target.arch >= 90 else every_kind_of_instruction()  # all take minutes
    for binary in [*(each.compile(target) for each in dict.fromkeys(chosen)), *dense_binaries(target)]:
        print(binary.name, len(binary.asm["cubin"]), re.search(r"\.target (\w+)", binary.asm["ptx"])[1])
