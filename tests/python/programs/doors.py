"""Makes a function of some of a program's lines, and passes it through compile or export.

`inside(line)` adds a line to the function. The tensors that it takes from outside are its
arguments, or else its module's buffers. It returns those that it defines and does not delete.
"""

import re
import tempfile

import torch

import tarry


def tensor_names(line):
    return re.findall(r"\bt\d+\b", line)


# PyTorch's own `cond` and `while_loop` call Dynamo even in eager.
def plain_cond(predicate, yes, no, operands):
    return (yes if predicate else no)(*operands)


def plain_while_loop(test, body, carried):
    while test(*carried):
        carried = body(*carried)
    return carried


def cpu_twin(tensor):
    size = tensor.untyped_storage().nbytes() // tensor.element_size()
    flat = tensor.as_strided((size,), (1,), 0).to("cpu", copy=True)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


class Model(torch.nn.Module):
    def __init__(self, function, buffers):
        super().__init__()
        self.function, self.buffer_names = function, list(buffers)
        for name, tensor in buffers.items():
            self.register_buffer(name, cpu_twin(tensor))

    def forward(self, *arguments):
        return self.function(*arguments, *(getattr(self, name) for name in self.buffer_names))


class Doors:
    def __init__(self, names, compiler):
        self._names, self._compiler = names, compiler
        self._body, self._function, self._arguments = [], None, []
        names.update(
            inside=self._body.append,
            compile=self._compile,
            export=self._export,
            call=self._call,
            cond=torch.cond if compiler else plain_cond,
            while_loop=torch.while_loop if compiler else plain_while_loop,
            region=torch.compiler.nested_compile_region if compiler else lambda block: block,
        )

    def close(self):
        if self._function and self._compiler:
            torch.compiler.reset()

    def _define(self, buffers=()):
        """Return the function, and the names of the buffers that follow its arguments."""
        deleted = [line.split()[1] for line in self._body if line.startswith("del ")]
        lines = [line for line in self._body if not line.startswith("del ")]
        defined = [line.split()[0] for line in lines if re.match(r"t\d+ = ", line)]
        taken = sorted({name for line in lines for name in tensor_names(line)} - {*defined})
        self._arguments = [name for name in taken if name not in buffers]
        buffers = [name for name in taken if name in buffers]
        results = [name for name in defined if name not in deleted]
        head = f"def function({', '.join(self._arguments + buffers)}):"
        exec("\n    ".join([head, *lines, f"return [{', '.join(results)}]"]), self._names)
        return self._names["function"], buffers

    def _compile(self, dynamic):
        self._function, _ = self._define()
        if self._compiler:
            backend = "tarry" if self._compiler == "tarry" else "aot_eager"
            self._function = torch.compile(self._function, backend=backend, dynamic=dynamic)

    def _export(self, buffers, decomposed, saved):
        function, buffers = self._define(buffers.split())
        self._function = Model(function, {name: self._names[name] for name in buffers})
        if not self._compiler:
            return
        examples = tuple(cpu_twin(self._names[name]) for name in self._arguments)
        program = torch.export.export(self._function, examples)
        program = program.run_decompositions() if decomposed else program
        if self._compiler == "tarry":
            program = tarry.export(program)
        if self._compiler == "tarry" and saved:
            with tempfile.TemporaryDirectory() as folder:
                program.save(f"{folder}/bundle")
                program = tarry.load(f"{folder}/bundle")
        self._function = program.module()

    def _call(self):
        """Return the results, and then the arguments, which the call may have changed."""
        arguments = [self._names[name] for name in self._arguments]
        return [*self._function(*arguments), *arguments]
