"""Statements as the machine's instructions, in which every operand is a numbered register."""

import functools
import re
from typing import NamedTuple

from . import machine
from .faults import UnknownInstruction
from .parse import Kernel, parse

SPECIAL_REGISTERS = ["%tid.x", "%laneid", "%warpid", "%ctaid.x", "%ctaid.y", "%ctaid.z"]
LAUNCH_REGISTERS = ["%nctaid.x", "%nctaid.y", "%nctaid.z", "%ntid.x"]

# The only modifiers that are dropped: they say where to cache a value, and cannot change it.
_CACHE_HINT = re.compile(
    r"\.(?:ca|cg|cs|wb|wt|L1::(?:evict_(?:normal|first|last)|no_allocate)"
    r"|L2::(?:cache_hint|64B|128B|256B))(?=\.)"
)
_CACHE_POLICY = re.compile(r"createpolicy\.fractional\.L2::evict_(?:normal|first|last)\.b64")
_ADDRESS = re.compile(r"\[([^+]+)(?:\+(-?\d+))?\]")


class Code(NamedTuple):
    kernel: Kernel
    instructions: object  # an array of machine.Instruction
    constants: list[int | str]  # a literal, or the name of a parameter or of a launch register
    num_registers: int


def _literal(operand):
    """The bits of `operand`, or None if it is no literal."""
    if re.fullmatch(r"0[fF][0-9A-Fa-f]{8}|0[dD][0-9A-Fa-f]{16}", operand):
        return int(operand[2:], 16)
    if re.fullmatch(r"-?(?:0|[1-9]\d*|0[xX][0-9A-Fa-f]+)U?", operand):
        return int(operand.rstrip("U"), 0) % 2**64
    if symbol := re.fullmatch(r"global_smem(?:\+(\d+))?", operand):
        return int(symbol[1] or 0)  # all of Triton's shared memory, so it starts at 0
    return None


def _canonical(mnemonic, operands):
    """The spelling under which the machine's table has this instruction."""
    mnemonic = mnemonic.replace(".shared::cta.", ".shared.").replace(".param::entry.", ".param.")
    if mnemonic.startswith(("ld.global.", "st.global.")):
        policies = mnemonic.count(".L2::cache_hint.")
        return _CACHE_HINT.sub("", mnemonic), operands[: len(operands) - policies]
    if _CACHE_POLICY.fullmatch(mnemonic):
        return "mov.b64", [operands[0], "0"]
    if mnemonic in ("bar.sync", "barrier.sync") and operands == ["0"]:
        return mnemonic, []  # any other operands make it a barrier for only some warps
    if mnemonic.startswith("mov."):
        for name, operand in zip(["unpack", "pack"], operands, strict=False):
            if parts := operand.count(","):
                return f"{name}{parts + 1}{mnemonic.removeprefix('mov')}", operands
    return mnemonic, operands


def _flatten(kernel, statement):
    """The statement's form, its registers and literals, and its offset or branch target."""
    mnemonic, operands = _canonical(statement.mnemonic, statement.operands)
    flat, offset = [], 0
    for operand in operands:
        if operand in kernel.labels:
            offset = kernel.labels[operand]
        elif address := _ADDRESS.fullmatch(operand):
            flat.append(address[1])
            offset = int(address[2] or 0)
        else:
            flat += operand.strip("{}").split(",")
    form = machine.find_form(mnemonic, len(flat))
    if form is None or (offset and mnemonic.startswith("ld.param")):
        detail = f"no definition of {statement.mnemonic} with these operands"
        raise UnknownInstruction(kernel, statement.line, detail)
    return form, flat, offset


@functools.cache
def decode(ptx):
    """Fails on anything unknown, even where control would never reach it."""
    kernel = parse(ptx)
    flattened = [_flatten(kernel, statement) for statement in kernel.statements]

    constants, variables = {}, {}
    for statement, (_, operands, _) in zip(kernel.statements, flattened, strict=True):
        for operand in filter(None, [statement.guard, *operands]):
            if operand in kernel.registers or operand == "_":
                variables[operand] = None
            elif operand in kernel.parameters or operand in LAUNCH_REGISTERS:
                constants[operand] = operand
            elif (bits := _literal(operand)) is not None:
                constants[operand] = bits
            elif operand not in SPECIAL_REGISTERS:
                raise UnknownInstruction(kernel, statement.line, f"unknown operand {operand}")
    number = {name: i for i, name in enumerate([*SPECIAL_REGISTERS, *constants, *variables])}

    instructions = [
        machine.Instruction(
            form,
            offset,
            statement.line,
            number.get(statement.guard, -1),
            statement.guard_negated,
            tuple(number[operand] for operand in operands),
        )
        for statement, (form, operands, offset) in zip(kernel.statements, flattened, strict=True)
    ]
    array = machine.array(machine.Instruction, instructions)
    return Code(kernel, array, list(constants.values()), len(number))
