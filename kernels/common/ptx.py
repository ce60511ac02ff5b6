"""What Triton has no words for: shared memory by index, and votes within a warp. For NVIDIA GPUs only.

Every tensor here has one int32 per thread, which leaves the compiler no choice of layout: entry `i` is in
lane `i % 32` of warp `i // 32`. The compiler does not know of this memory, so callers place the barriers.
"""

import triton
import triton.language as tl

SHARED_WORDS = tl.constexpr(10240 + 512)
_DECLARATION = tl.constexpr(f"{{ .shared .align 4 .b32 words[{SHARED_WORDS.value}]; mov.u32 $0, words; }}")


@triton.jit
def shared_words():
    """The address of `SHARED_WORDS` words that belong to this program. Call it once, first."""
    return tl.inline_asm_elementwise(_DECLARATION, "=r", [], tl.int32, False, 1)


@triton.jit
def load(words, index):
    return tl.inline_asm_elementwise(
        "ld.shared.b32 $0, [$1];", "=r,r", [words + 4 * index], tl.int32, False, 1
    )


@triton.jit
def store(words, index, value):
    arguments = [words + 4 * index, value]
    tl.inline_asm_elementwise("st.shared.b32 [$1], $2;", "=r,r,r", arguments, tl.int32, False, 1)


@triton.jit
def increment(words, index):
    tl.inline_asm_elementwise("red.shared.add.u32 [$1], 1;", "=r,r", [words + 4 * index], tl.int32, False, 1)


@triton.jit
def load_half(words, offset):
    """`offset` is in bytes."""
    return tl.inline_asm_elementwise("ld.shared.u16 $0, [$1];", "=r,r", [words + offset], tl.int32, False, 1)


_VOTES = "".join(
    f"and.b32 v{bit}, $1, {1 << bit}; setp.ne.b32 p, v{bit}, 0; "
    f"vote.sync.ballot.b32 v{bit}, p, -1; @!p not.b32 v{bit}, v{bit}; "
    + ("" if bit == 0 or bit % 2 else f"lop3.b32 v0, v0, v{bit - 1}, v{bit}, 0x80; ")
    for bit in range(9)
)
_PEERS = tl.constexpr(f"{{ .reg .pred p; .reg .b32 v<9>; {_VOTES} mov.b32 $0, v0; }}")


@triton.jit
def lanes_agreeing(digit):
    """A bit for each lane of the warp whose `digit`, of nine bits, equals ours."""
    return tl.inline_asm_elementwise(_PEERS, "=r,r", [digit], tl.int32, False, 1)


@triton.jit
def take_turns(words, offset, peers):
    """Add 1 to a half word that no other warp uses, lowest lane first, and return what it held.

    `peers` has a bit for each lane with the same `offset`, which is in bytes.
    """
    code: tl.constexpr = """{
        .reg .b32 held, lanes;
        .reg .pred last;
        ld.shared.u16 held, [$1];
        bar.warp.sync -1;
        mov.b32 lanes, %lanemask_gt;
        and.b32 lanes, lanes, $2;
        setp.eq.b32 last, lanes, 0;
        mov.b32 lanes, %lanemask_le;
        and.b32 lanes, lanes, $2;
        popc.b32 lanes, lanes;
        add.s32 held, held, lanes;
        @last st.shared.u16 [$1], held;
        bar.warp.sync -1;
        add.s32 $0, held, -1;
    }"""
    return tl.inline_asm_elementwise(code, "=r,r,r", [words + offset, peers], tl.int32, False, 1)


@triton.jit
def join(low, high):
    """Two half words in one register. The compiler would keep them apart if it saw how they are joined."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, 0x5410;", "=r,r,r", [low, high], tl.int32, False, 1
    )
