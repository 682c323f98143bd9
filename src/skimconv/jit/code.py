"""The text of one LLVM function while it is being written."""

import itertools

from skimconv.jit.target import Target

# `skimconv_kernel` has the signature that GOMP_parallel calls; Intel's runtime calls the other.
_MODULE = """\
target triple = "{triple}"
{declarations}

define void @skimconv_kernel(ptr %arguments) #0 {{
{body}
ret void
}}

define void @skimconv_microtask(ptr %thread, ptr %team, ptr %arguments) #0 {{
call void @skimconv_kernel(ptr %arguments)
ret void
}}

attributes #0 = {{ noinline nounwind "no-builtins" \
"prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}" }}
"""


class Code:
    """Collects instructions as text, which is fast enough to key the disk cache on."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._prologue: list[str] = []
        self._lines: list[str] = []
        self._declarations: dict[str, None] = {}
        self._numbers = itertools.count()

    def name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def define(self, instruction: str) -> str:
        """Add an instruction and return the name of its result."""
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return name

    def allocate(self, what: str) -> str:
        """Reserve stack space, once per call however deep in loops it is asked for."""
        name = self.name("%slot")
        self._prologue.append(f"{name} = alloca {what}")
        return name

    def declare(self, signature: str) -> None:
        self._declarations[f"declare {signature}"] = None

    def module(self) -> str:
        return _MODULE.format(
            triple=self.target.cpu.triple,
            declarations="\n".join(self._declarations),
            body="\n".join(self._prologue + self._lines),
            bits=8 * self.target.machine.vector_bytes,
        )
