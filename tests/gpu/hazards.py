"""Finds races with asynchronous wgmma instructions in compiled sm_90 code.

A wgmma reads its A registers and updates its accumulators until a wait retires its group. Until
then nothing may write the former, or touch the latter. ptxas before 13.3 breaks the first rule.

Each wgmma is followed down every path, feasible or not, until it is retired. An instruction on the
way that is not listed here raises `UnknownCode`.
"""

import re
import subprocess
import tempfile
from dataclasses import dataclass

import triton

# These write their first register operand that is not an address, and no other.
WRITES_FIRST = """
    ATOM|ATOMG|ATOMS|B2R|BMSK|BREV|CS2R|F2F|F2FP|F2I|F2IP|FADD|FFMA|FLO|FMNMX|FMUL|FRND|FSEL|FSET
    |HADD2|HFMA2|HMNMX2|HMUL2|HSET2|I2F|I2FP|I2I|I2IP|IABS|IADD3|IDP|IMAD|IMNMX|LD|LDC|LDG|LDL|LDS
    |LDSM|LEA|LOP3|MATCH|MOV|MOVM|MUFU|P2R|POPC|PRMT|S2R|SEL|SGXT|SHF|SHFL|SYNCS|VIADD|VIADDMNMX
    |VIMNMX|VIMNMX3|VOTE
"""
# These write only memory, predicates or uniform registers.
WRITES_NONE = """
    ACQBULK|ARRIVES|BAR|BPT|BRA|BREAK|BSSY|BSYNC|CALL|CCTL|CGAERRBAR|DEPBAR|ELECT|ENDCOLLECTIVE
    |ERRBAR|EXIT|FCHK|FENCE|FSETP|HSETP2|ISETP|LDGDEPBAR|LDGSTS|MEMBAR|NANOSLEEP|NOP|PLOP3|PREEXIT
    |R2P|R2UR|RED|REDG|REDUX|RET|S2UR|ST|STG|STL|STS|STSM|UBMSK|UBREV|UFLO|UIADD3|UIMAD|UISETP|ULDC
    |ULEA|ULOP3|UMOV|UP2UR|UPLOP3|UPOPC|UPRMT|UR2UP|USEL|USGXT|USHF|UTMACCTL|UTMACMDFLUSH|UTMALDG
    |UTMAPF|UTMASTG|VOTEU|WARPSYNC|YIELD
"""
REGISTER = re.compile(r"\bR(\d+)")


class UnknownCode(Exception):
    """The listing holds something whose effect this check cannot tell."""


@dataclass(frozen=True)
class Instruction:
    address: str
    guard: str  # the predicate, if it has one
    opcode: str
    operands: tuple[str, ...]

    def __str__(self) -> str:
        parts = (f"/*{self.address}*/", self.guard, self.opcode, ", ".join(self.operands))
        return " ".join(filter(None, parts))

    @property
    def name(self) -> str:
        return self.opcode.split(".")[0]

    @property
    def is_wgmma(self) -> bool:
        return self.name.endswith("GMMA")

    @property
    def waits_for(self) -> int | None:
        """For a wait: how many of the latest groups it lets run on."""
        if not self.opcode.startswith("WARPGROUP.DEPBAR"):
            return None
        if self.opcode != "WARPGROUP.DEPBAR.LE" or self.operands[0] != "gsb0":
            raise UnknownCode(str(self))
        return int(self.operands[1], 16)

    def registers(self) -> tuple[set[int], set[int]]:
        """(written, read or written).

        A wide operand stands for its first register. It is at most four wide and aligned to its
        width, and a wgmma's registers are whole aligned fours, so it is never partly among them.
        """
        if self.is_wgmma:
            inputs, accumulators = self.wgmma_registers()
            return accumulators, inputs | accumulators
        named = {int(number) for number in REGISTER.findall(" ".join(self.operands))}
        if re.fullmatch(WRITES_FIRST, self.name, re.VERBOSE):
            plain = [operand for operand in self.operands if re.fullmatch(r"R(\d+|Z)\S*", operand)]
            return {int(number) for number in REGISTER.findall("".join(plain[:1]))}, named
        is_fence = self.opcode == "WARPGROUP.ARRIVE" or self.waits_for is not None
        if is_fence or re.fullmatch(WRITES_NONE, self.name, re.VERBOSE):
            return set(), named
        raise UnknownCode(str(self))

    def wgmma_registers(self) -> tuple[set[int], set[int]]:
        """(the registers that it only reads, its accumulators)."""
        shape = re.fullmatch(r"[HQI]GMMA\.64x(\d+)x\d+\.(F32|S32|F16|[SU]8)[.\w]*", self.opcode)
        operands = re.fullmatch(
            r"R(\d+|Z), (?:R(\d+), )?gdesc\[UR\w+\][.\w]*, R(\d+|Z)(?:, !?UP\w+)?(?:, gsb0)?",
            ", ".join(self.operands),
        )
        if not shape or not operands:
            raise UnknownCode(str(self))

        def span(first: str | None, count: int) -> set[int]:
            if first in (None, "Z"):
                return set()
            if int(first) % 4 or count % 4:
                raise UnknownCode(str(self))
            return set(range(int(first), int(first) + count))

        # 128 threads share a tile of 64 x N sums.
        width = int(shape[1]) // (4 if shape[2] == "F16" else 2)
        accumulators = span(operands[1], width)
        return span(operands[2], 4) | (span(operands[3], width) - accumulators), accumulators


class Listing:
    """A kernel's code, as nvdisasm prints it."""

    def __init__(self, text: str) -> None:
        self.code: list[Instruction] = []
        self.labels: dict[str, int] = {}
        for line in map(str.strip, text.splitlines()):
            if found := re.fullmatch(r"/\*(\w+)\*/\s+(@!?U?P\w+)?\s*([\w.]+)\s*(.*?)\s*;", line):
                operands = tuple(re.split(r",\s*", found[4])) if found[4] else ()
                self.code.append(Instruction(found[1], found[2] or "", found[3], operands))
            elif re.fullmatch(r"\S+:", line):
                self.labels[line[:-1]] = len(self.code)
            elif line and not line.startswith((".", "//")):
                raise UnknownCode(line)
        if not self.code:
            raise UnknownCode("the listing has no instructions")
        self.wgmmas = [at for at, instruction in enumerate(self.code) if instruction.is_wgmma]
        self.longest_wait = max(instruction.waits_for or 0 for instruction in self.code)

    def successors(self, at: int) -> list[int]:
        instruction = self.code[at]
        targets = []
        if instruction.name == "RET":  # to any caller
            targets = [i + 1 for i, other in enumerate(self.code) if other.name == "CALL"]
        elif instruction.name in ("BRA", "CALL") or instruction.opcode == "WARPSYNC.COLLECTIVE":
            label = re.fullmatch(r"`\((\S+)\)", instruction.operands[-1])
            is_indirect = instruction.name == "CALL" and len(instruction.operands) > 1
            if not label or label[1] not in self.labels or is_indirect:
                raise UnknownCode(str(instruction))
            targets = [self.labels[label[1]]]
        form = (instruction.opcode, len(instruction.operands))
        always_leaves = instruction.name == "RET" or form in (("BRA", 1), ("EXIT", 0))
        if instruction.guard or not always_leaves:
            targets.append(at + 1)
        return [target for target in targets if target < len(self.code)]

    def flight(self, wgmma: int) -> set[tuple[int, int]]:
        """Every step (from, to) that can be taken between this wgmma's issue and its retirement."""
        # A state is an instruction just run, and the groups committed from this wgmma's own on.
        pending = [(wgmma, int("gsb0" in self.code[wgmma].operands))]
        seen, steps = set(pending), set()
        while pending:
            at, commits = pending.pop()
            for following in self.successors(at):
                steps.add((at, following))
                instruction, count = self.code[following], commits
                instruction.registers()  # raises if it is unknown, as it may then be a jump
                # A wait or a commit under a predicate may not happen, which is the worse case.
                if not instruction.guard:
                    if instruction.waits_for is not None and count > instruction.waits_for:
                        continue
                    if instruction.is_wgmma and "gsb0" in instruction.operands:
                        count = min(count + 1, self.longest_wait + 1)
                if (following, count) not in seen:
                    seen.add((following, count))
                    pending.append((following, count))
        return steps

    def hazards(self) -> list[str]:
        found = []
        for at in self.wgmmas:
            wgmma = self.code[at]
            inputs, accumulators = wgmma.wgmma_registers()
            for other in (self.code[i] for i in sorted({to for _, to in self.flight(at)})):
                written, touched = other.registers()
                if other.is_wgmma and written == accumulators:
                    touched -= accumulators  # the hardware orders the sums into one tile
                if written & inputs:
                    found.append(f"{other} overwrites an operand of {wgmma}")
                elif touched & accumulators:
                    found.append(f"{other} uses an accumulator of {wgmma}")
        return found

    def overlaps(self) -> bool:
        return any(to <= at <= start for at in self.wgmmas for start, to in self.flight(at))


def disassemble(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def hazards(cubin: bytes) -> list[str]:
    """A line for each instruction that can race with a wgmma in flight."""
    return Listing(disassemble(cubin)).hazards()


def overlaps(cubin: bytes) -> bool:
    """Whether a wgmma can still be in flight when a loop round it starts its next step."""
    return Listing(disassemble(cubin)).overlaps()
