"""What Triton has no words for: shared memory by index, and votes within a warp. For NVIDIA GPUs only.

Every tensor here has one int32 per thread, which leaves the compiler no choice of layout: entry `i` is in
lane `i % 32` of warp `i // 32`. The compiler does not know of this memory, so callers place the barriers.
"""

import triton
import triton.language as tl

SHARED_WORDS = tl.constexpr(8192 + 512)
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
def lanes_agreeing(flag):
    """A bit for each lane of the warp in which `flag` is zero if ours is, or non-zero if ours is."""
    code: tl.constexpr = (
        "{ .reg .pred p; setp.ne.b32 p, $1, 0; vote.sync.ballot.b32 $0, p, -1; @!p not.b32 $0, $0; }"
    )
    return tl.inline_asm_elementwise(code, "=r,r", [flag], tl.int32, False, 1)


@triton.jit
def take_turns(words, index, peers):
    """Add 1 to a word that no other warp uses, lowest lane first, and return what it held.

    `peers` has a bit for each lane with the same index.
    """
    code: tl.constexpr = """{
        .reg .b32 held, earlier;
        .reg .pred first;
        ld.shared.b32 held, [$1];
        bar.warp.sync -1;
        mov.b32 earlier, %lanemask_lt;
        and.b32 earlier, earlier, $2;
        setp.eq.b32 first, earlier, 0;
        popc.b32 earlier, earlier;
        add.s32 earlier, earlier, held;
        .reg .b32 all;
        popc.b32 all, $2;
        add.s32 all, all, held;
        @first st.shared.b32 [$1], all;
        bar.warp.sync -1;
        mov.b32 $0, earlier;
    }"""
    return tl.inline_asm_elementwise(code, "=r,r,r", [words + 4 * index, peers], tl.int32, False, 1)
