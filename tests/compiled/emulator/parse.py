"""The text of a PTX module as a list of statements. Nothing here knows what they mean."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from .faults import UnknownInstruction

_ENTRY = re.compile(r"\.entry\s+(\w+)\s*\(([^)]*)\)([^{]*)\{")
_PARAMETER = re.compile(r"\.param\s+\.[a-z](\d+)\s[^,]*?(\w+)\s*(?:,|$)")
_REMARK = re.compile(r"//.*|^[ \t]*\.(?:loc|pragma)\b.*", re.MULTILINE)
_ITEM = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[$\w]+):(?!:)|(?P<statement>[^;]+);)")
_STATEMENT = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|[^,\s][^,]*")


class Statement(NamedTuple):
    line: int
    guard: str | None
    guard_negated: bool
    mnemonic: str
    operands: list[str]  # without spaces: "%r1", "{%r1,%r2}", "[%rd1+8]"


@dataclass
class Kernel:
    name: str
    text: str
    parameters: dict[str, int]  # the size of each in bytes
    threads: int | None  # what .reqntid demands
    registers: set[str] = field(default_factory=set)
    labels: dict[str, int] = field(default_factory=dict)  # the statement that follows each
    statements: list[Statement] = field(default_factory=list)


def _declared_registers(declaration):
    for name in declaration.split(None, 1)[1].replace(" ", "").split(","):
        stem, _, count = name.rstrip(">").partition("<")
        yield from (f"{stem}{number}" for number in range(int(count))) if count else [name]


def parse(ptx):
    """The module's one kernel."""
    text = _REMARK.sub("", ptx)  # keeps the lines where they are
    entry = _ENTRY.search(text)
    name, parameters, directives = entry.groups()
    sizes = {symbol: int(bits) // 8 for bits, symbol in _PARAMETER.findall(parameters)}
    threads = re.search(r"\.reqntid\s+(\d+)", directives)
    kernel = Kernel(name, ptx, sizes, threads and int(threads[1]))

    position, depth = entry.end(), 1
    line = 1 + text.count("\n", 0, position)
    while depth:
        item = _ITEM.match(text, position)
        start = item.start(item.lastgroup)
        line += text.count("\n", position, start)
        if item["brace"]:
            depth += 1 if item["brace"] == "{" else -1
        elif item["label"] in kernel.labels:
            raise UnknownInstruction(kernel, line, "labels local to a block are not modelled")
        elif item["label"]:
            kernel.labels[item["label"]] = len(kernel.statements)
        else:
            negated, guard, mnemonic, rest = _STATEMENT.match(item["statement"]).groups()
            if mnemonic == ".reg":
                kernel.registers.update(_declared_registers(rest))
            else:
                operands = ["".join(operand.split()) for operand in _OPERAND.findall(rest)]
                kernel.statements.append(Statement(line, guard, bool(negated), mnemonic, operands))
        position = item.end()
        line += text.count("\n", start, position)
    # Control that falls off the end returns.
    kernel.statements.append(Statement(line, None, False, "ret", []))
    return kernel
