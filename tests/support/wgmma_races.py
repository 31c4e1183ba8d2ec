"""Finds, in Hopper's machine code, instructions that disturb the registers of an unfinished product.

A `wgmma` (HGMMA in the listing) runs in the background. Until a wait covers it, nothing may write the registers of its
left operand, and only another `wgmma` may touch its sums. An HGMMA with the flag "gsb0" ends a group of products, and
"WARPGROUP.DEPBAR.LE gsb0, N" waits for all groups but the newest N.

The check follows every path through the kernel, until the set of busy registers at each instruction stops growing.
"""

import re
from typing import NamedTuple

QUAD = 4  # Operands and wide results are aligned, so none of them shares a run of four registers with another.
OLDEST = 8  # Groups that are older than this count as this old, so that the search ends in a loop without a wait.
RESULT_AFTER_PREDICATE = ("ATOM", "LOP3", "SHFL")


class Instruction(NamedTuple):
    address: int
    is_conditional: bool
    opcode: str
    operands: list[str]

    def __str__(self):
        return f"{self.address:04x}: {self.opcode} {', '.join(self.operands)}"

    @property
    def branch_target(self):
        return int(self.operands[-1], 16) if self.opcode.startswith(("BRA", "CALL")) else None


class Busy(NamedTuple):
    """Four registers of an unfinished product."""

    quad: int
    is_sum: bool
    age: int  # How many groups have ended since the product began, including its own.


def parse(listing):
    """The instructions in the output of `cuobjdump -sass`."""
    return [
        Instruction(int(address, 16), bool(guard), opcode, [each.strip() for each in operands.split(",")])
        for address, guard, opcode, operands in re.findall(r"/\*(\w{4,})\*/\s+(@\S+ +)?([\w.]+)([^;]*);", listing)
    ]


def quads_in(*operands):
    return {int(number) // QUAD for operand in operands for number in re.findall(r"\bR(\d+)", operand)}


def written_quads(instruction):
    first, *others = instruction.operands
    if instruction.opcode.startswith(RESULT_AFTER_PREDICATE) and first.startswith("P"):
        first = others[0]
    return quads_in(first) if first.startswith("R") else set()  # A store begins with an address in brackets.


def is_product(instruction):
    return instruction.opcode[1:5] == "GMMA"  # The first letter gives the operands' format.


def busy_after(instruction, busy):
    if instruction.opcode.startswith("WARPGROUP.DEPBAR") and not instruction.is_conditional:
        return {each for each in busy if each.age <= int(instruction.operands[1], 16)}
    if not is_product(instruction):
        return busy
    sums, left = instruction.operands[:2]
    columns = int(instruction.opcode.split("x")[1])  # Of 64 rows of float32 sums, which 128 threads share.
    busy = busy | {Busy(quad, is_sum=False, age=0) for quad in quads_in(left)}
    busy |= {Busy(first + i, is_sum=True, age=0) for first in quads_in(sums) for i in range(columns // 2 // QUAD)}
    if "gsb0" in instruction.operands:
        return {each._replace(age=min(each.age + 1, OLDEST)) for each in busy}
    return busy


def successors(instruction, next_address):
    if instruction.opcode.startswith(("BRX", "JM")):
        raise NotImplementedError(f"Cannot follow {instruction}")
    is_plain_jump = instruction.opcode == "BRA" and len(instruction.operands) == 1
    leaves = (is_plain_jump or instruction.opcode.startswith(("EXIT", "RET"))) and not instruction.is_conditional
    return {None if leaves else next_address, instruction.branch_target} - {None}


def disturbs(instruction, busy):
    written = written_quads(instruction)
    touched = set() if is_product(instruction) else quads_in(*instruction.operands)
    return any(each.quad in (touched if each.is_sum else written) for each in busy)


def find_races(code):
    """The instructions that, on some path, disturb an unfinished product."""
    by_address = {each.address: each for each in code}
    next_address = dict(zip(by_address, list(by_address)[1:], strict=False))
    busy_before = {code[0].address: set()}
    to_visit = {code[0].address}
    while to_visit:
        address = min(to_visit)
        to_visit.remove(address)
        busy = busy_after(by_address[address], busy_before[address])
        for following in successors(by_address[address], next_address.get(address)):
            if following not in busy_before or not busy <= busy_before[following]:
                busy_before[following] = busy | busy_before.get(following, set())
                to_visit.add(following)
    return [each for each in code if disturbs(each, busy_before.get(each.address, ()))]
