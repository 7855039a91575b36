"""What the emulator raises."""


class Fault(Exception):
    """Names the kernel and the line of PTX and, for a fault at run time, program and thread."""

    def __init__(self, kernel, line, detail, program=None, thread=None):
        self.line, self.program, self.thread = line, program, thread
        where = "" if program is None else f", program {program}, thread {thread}"
        statement = " ".join(kernel.text.splitlines()[line - 1].split())
        super().__init__(f"{kernel.name}, PTX line {line}{where}: {detail}\n    {statement}")


class GlobalOutOfBounds(Fault):
    """An access outside the tensor that its address was derived from."""


class SharedOutOfBounds(Fault):
    """An access outside the shared memory that the launch asked for."""


class Misaligned(Fault):
    """An address that is no multiple of the size of the access."""


class MissingBarrier(Fault):
    """Two threads use a byte of shared memory, one of them writing, with no barrier between."""


class Divergence(Fault):
    """A barrier or a shuffle that some of its threads do not reach."""


class PoisonUsed(Fault):
    """A value that nothing wrote reaches a tensor, an address or a predicate."""


class EndlessLoop(Fault):
    """A warp that branches millions of times."""


class UnknownInstruction(Fault):
    """An instruction, modifier, operand or directive that the emulator does not define."""
