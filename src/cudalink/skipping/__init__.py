"""Compile the kernels of a file that also has host code.

nvcc splits a .cu file between a host compiler and a device compiler. NVRTC has no host compiler, so it fails on
``#include <vector>``, on ``main`` and on a kernel launch. This package replaces the host code with spaces and compiles
what is left. The result must equal nvcc's, so the compile raises wherever a removal could silently change device code.

Take this file::

    #include <vector>
    #ifdef __GNUC__
    #define TILE 8
    #endif
    struct Plan { static constexpr int tile = TILE; std::vector<int> sizes; };
    long count(int n) { return std::vector<int>(n).size(); }
    __global__ void k(int *p) { *p = Plan::tile + sizeof(count(1)); }
    int main() { k<<<1, 1>>>(nullptr); }

attempts.py has the entry point, `first_attempt`, and drives the steps. Read it first, and then the others in this
order:

1. files.py finds the user's headers. <vector> is a *host header*, which only host code can use, so it is not read.
2. marking.py puts a *marker*, a numbered identifier, after each directive, semicolon and brace.
3. preprocessing.py has NVRTC preprocess the marked text, with nvcc's macros defined. The markers that come out show
   that the branch of ``#ifdef __GNUC__`` was taken, and where each token was written.
4. assumptions.py repeats step 3 for each possible value of a macro that only nvcc knows, such as the version of GCC,
   and raises if the device code differs. This file needs no repetition.
5. parsing.py splits the tokens into declarations: `Plan` with its two members, `count`, `k` and `main`.
6. outline.py indexes the declarations, and finds where each runs: `k` is a kernel, and `count` is a host function.
7. selection.py decides what stays. `k` names `Plan` and `count`, so they stay, and `main` does not. `count` loses its
   body. The field `sizes` is *refused*, which means that it is left out because it cannot be compiled. `Plan` then has
   the wrong layout, but it is only used before ``::``, so it can stay.
8. rewriting.py blanks everything else in the original text, so that NVRTC's messages have the user's line numbers::

    #define TILE 8
    struct Plan { static constexpr int tile = TILE;                         };
    long count(int n) ;
    __global__ void k(int *p) { *p = Plan::tile + sizeof(count(1)); }

The pipeline compiles that text. If NVRTC reports an error in a declaration that device code may not need, attempts.py
refuses that declaration too, and steps 7 and 8 run again. Two steps follow a compile that succeeds:

9. hazards.py raises unless each refusal is known to be safe. Had `count` returned a ``std::vector``, it could not even
   be declared. ``sizeof(count(1))`` could then silently use another overload, if the file had one.
10. checks.py detects a result that is correct but of no use: one with no kernel, say, or with a ``__constant__``
    variable that only the skipped code fills.

kernel_finder.py is not a step. It lists the kernels for `cudalink.load`, from the result of steps 1 to 6.

Names and tokens are bytes throughout, because a source need not be valid UTF-8. An *index* is a position in the list of
preprocessed tokens, and an *offset* is a position in the bytes of a file.
"""

from cudalink.skipping.attempts import first_attempt

__all__ = ["first_attempt"]
