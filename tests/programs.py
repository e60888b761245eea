"""Generate whole programs from the constructs in the folder `constructs`.

Each construct decides one number, which a kernel of its own stores. So the PTX of two compilers can be compared with
no GPU, and a difference names its construct. A file of constructs has a line of description, and then entries:

    === name [tag] [tag]
    the declarations
    --- path
    the text of a header, if the construct has one
    ==> the number, as a constant expression. After "-->" instead, it is any expression of device code.

| Tag | Meaning |
|---|---|
| may be refused | An error is a right answer too. Every other construct must compile. |
| warns | Host code fills the variable `filled@`, so a warning must name it. |
| global | It cannot be put in a namespace, or be in a program twice. |
| c++20 | It needs that dialect. |
| slow | Its headers take seconds to compile. |

| In the text | What it becomes |
|---|---|
| @ | A suffix that keeps the names of this construct apart from all others |
| `a|b|c` | One of these spellings |
| $N | A number from 2 to 99. It may come from another construct, on which this construct then depends. |
| $IF condition $THEN | An `#if` that decides the number. It takes the place of the "==>" line. |
| $T and the other keys of WORDS | One of their spellings, and the same one throughout the construct |

The includes for the names in INCLUDES are added. Headers below `inc` are the user's own. Those below `installed` stand
for a host library that is installed where nvcc runs, and cudalink does not get them.
"""

import pathlib
import random
import re
import zlib
from typing import NamedTuple

WORDS = {
    "HOST_MEMBER": [
        "", "$HOST_TYPE name() const { return {}; }", "void save($HOST_TYPE &to);", "static $HOST_TYPE all;",
        "__host__ int print() { $HOST_CALL return '}'; }", "$HOST_TYPE *log;", "virtual void show(FILE *) {}",
        "\n#if 0\n$HOST_TYPE hidden;\n#endif\n", "template <class U> void each(U) { $HOST_CALL }",
    ],
    "HOST_TYPE": ["std::string", "std::vector<int>", "FILE", "timeval"],
    "HOST_CALL": [
        "std::cout << 1;", "fflush(stdout);", "std::to_string(1);", "getpid();", 'throw std::runtime_error("}");',
    ],
    # Only a host header says that these are `int`, and that the next are 2.
    "HOST_INT": ["pid_t", "std::vector<int>::value_type", "decltype(getpid())", "std::char_traits<char>::int_type"],
    "HOST_TWO": ["O_RDWR", "STDERR_FILENO", "(int)(sizeof(timeval) / 8)", "(int)(sizeof(std::vector<int>) / 12)"],
    "DEVICE": ["__device__", "__device__ inline", "__host__ __device__", "__forceinline__ __device__"],
    "HD": ["__host__ __device__", "__device__ __host__", "inline __host__ __device__"],
    "T": ["int", "short", "double", "float2", "long long"],
    # The traits of META compile much faster than libcu++'s.
    "STD": ["meta"] * 5 + ["std"],
}  # fmt: skip
INCLUDES = {
    r"std::(string|to_string|char_traits)": "<string>",
    r"std::vector": "<vector>",
    r"std::(cout|cin|ostream)": "<iostream>",
    r"std::runtime_error": "<stdexcept>",
    r"std::(is_same|enable_if|void_t|conditional)": "<type_traits>",
    r"std::(declval|tuple_|integral_constant)|tuple_size": "<utility>",
    r"std::(max|min)\b": "<algorithm>",
    r"numeric_limits": "<limits>",
    r"\bFILE\b|stdout": "<cstdio>",
    r"pid_t|getpid|STDERR_FILENO": "<unistd.h>",
    r"O_RDWR": "<fcntl.h>",
    r"timeval": "<sys/time.h>",
    r"meta::": '"meta.h"',
}
META = """#pragma once
namespace meta {
template <class, class> constexpr bool is_same_v = false;
template <class T> constexpr bool is_same_v<T, T> = true;
template <bool, class> struct enable_if {};
template <class T> struct enable_if<true, T> { using type = T; };
template <bool B, class T = void> using enable_if_t = typename enable_if<B, T>::type;
template <bool, class T, class> struct conditional { using type = T; };
template <class T, class F> struct conditional<false, T, F> { using type = F; };
template <bool B, class T, class F> using conditional_t = typename conditional<B, T, F>::type;
template <class...> using void_t = void;
template <class T> T &&declval();
}
"""
CONDITIONS = [
    "#if {}\nconstexpr int n@ = $N;\n#else\nconstexpr int n@ = 1;\n#endif",
    "#if 0\n#elif {}\n#define n@ $N\n#else\n#define n@ 1\n#endif",
    "enum {{ before@,\n#if {}\n  between@,\n#endif\n  n@ }};",
]
HOST_CODE = [
    "",
    "void run@(int *p) { got@<<<1, 1>>>(p); }",
    "void run@(std::vector<int> &v) { got@<<<dim3(1), 32, 0, 0>>>(v.data()); std::cout << v[0] << '\\n'; }",
    "struct Timer@ { cudaEvent_t start; std::string name; ~Timer@() { cudaEventDestroy(start); } };",
    "static std::vector<int> counts@{1, 2};\ntemplate <class T> T *make@() { T *p; cudaMalloc(&p, 4); return p; }",
]
MAINS = ["", "int main() { return 0; }\n", "int main(int argc, char **argv) { return cudaDeviceSynchronize(); }\n"]


class Construct(NamedTuple):
    """One entry of a file of constructs. `group` is the name of that file."""

    name: str
    group: str
    tags: frozenset[str]
    text: str

    @property
    def title(self):
        return f"{self.group}: {self.name}"

    @property
    def must_compile(self):
        return "may be refused" not in self.tags


class Piece(NamedTuple):
    """One spelling of a construct, with its kernel, its includes and its headers. It is a valid file by itself."""

    construct: Construct
    suffix: str
    text: str
    headers: dict[str, str]

    @property
    def kernel(self):
        return f"got{self.suffix}"


class WholeProgram(NamedTuple):
    pieces: tuple[Piece, ...]
    main: str
    dialect: str

    def files(self):
        """Return the text of each file by its path. The source is whole.cu."""
        headers = {path: text for piece in self.pieces for path, text in piece.headers.items()}
        return {"whole.cu": "".join(piece.text for piece in self.pieces) + self.main, **headers}


def read_constructs():
    for path in sorted(pathlib.Path(__file__).with_name("constructs").glob("*.txt")):
        for entry in path.read_text(encoding="utf-8").split("\n=== ")[1:]:
            heading, _, text = entry.partition("\n")
            tags = frozenset(re.findall(r"\[(.*?)\]", heading))
            yield Construct(heading.partition(" [")[0], path.stem, tags, text.strip() + "\n")


CONSTRUCTS = list(read_constructs())
GROUPS = sorted({construct.group for construct in CONSTRUCTS})
NUMBERS = [construct for construct in CONSTRUCTS if construct.group == "basics" and "==>" in construct.text]


def spell(construct, suffix, choose, nesting):
    """Choose a spelling of a construct. Return its declarations, its headers by their paths, and its number.

    `nesting` is the chance that $N comes from another construct.
    """
    text = re.sub(r"`([^`]*)`", lambda found: choose.choice(found[1].split("|")), construct.text)
    if condition := re.search(r"\$IF (.*) \$THEN", text):
        text = text.replace(condition[0], choose.choice(CONDITIONS).format(condition[1])) + "==> n@\n"
    for word, spellings in WORDS.items():
        text = re.sub(rf"\${word}\b", choose.choice(spellings), text)
    number = str(choose.randrange(2, 100))
    if "$N" in text and choose.random() < nesting:
        inner, _, value = spell(choose.choice(NUMBERS), suffix + "n", choose, nesting)
        text, number = inner + text, f"(2 + (int)({value}) % 98)"
    text, _, value = re.split(r"(?m)^(==>|-->) ", text.replace("$N", number).replace("@", suffix))
    declarations, *rest = re.split(r"(?m)^--- (.*)\n", text)
    return declarations, dict(zip(rest[::2], rest[1::2], strict=True)), value.strip()


def piece_of(construct, seed, *, plain=False):
    """Spell a construct and give it a kernel. Unless it is `plain`, it also gets host code and other surroundings."""
    choose = random.Random(f"{construct.name} {seed}")
    suffix = f"_{zlib.crc32(f'{construct.name} {seed}'.encode()):08x}"
    text, headers, value = spell(construct, suffix, choose, nesting=0 if plain else 0.4)
    body = f"constexpr int n = {value}; *p = n;" if "==>" in construct.text else f"*p = {value};"
    text += f'extern "C" __global__ void got{suffix}(int *p) {{ {body} }}\n'
    if not plain:
        text += choose.choice(HOST_CODE).replace("@", suffix) + "\n"

    # A library's header has to be included outside every namespace.
    library = rf"(?m)^#include (<(?!self{suffix}).*>)\n"
    everything = text + "".join(headers.values())
    includes = [name for pattern, name in INCLUDES.items() if re.search(pattern, everything)]
    includes += re.findall(library, text)
    text = re.sub(library, "", text)
    if '"meta.h"' in includes:
        headers["inc/meta.h"] = META
    if not plain:
        text = surround(text, headers, suffix, choose, in_namespace="global" not in construct.tags)
    return Piece(construct, suffix, "".join(f"#include {name}\n" for name in includes) + text, headers)


def surround(text, headers, suffix, choose, in_namespace):
    """Return a construct's text in another layout or scope, or as an include of a header that is added to `headers`."""
    if not re.search(r"#|//|__LINE__|\\\n", text) and choose.random() < 0.2:
        text = text.replace("\n", " ") + "\n"
    if in_namespace and choose.random() < 0.3:
        opening = choose.choice(["namespace outer@", "inline namespace outer@", "namespace outer@::in", 'extern "C++"'])
        text = f"{opening.replace('@', suffix)} {{\n{text}}}\n"
    if choose.random() < 0.15:
        text = f"#if defined(UNSET)\nit is {{ not code\n#elif defined(__CUDACC__)\n{text}#endif\n"
    if choose.random() < 0.1:
        text = text.replace("\n", "\r\n")
    if choose.random() < 0.25:
        headers[f"inc/piece{suffix}.h"] = f"#pragma once\n{text}"
        text = f'#include "piece{suffix}.h"\n' * choose.choice([1, 2])
    return text


def program_of(pieces, main):
    newer = any("c++20" in piece.construct.tags for piece in pieces)
    return WholeProgram(tuple(pieces), main, "c++20" if newer else "c++17")


def whole_group(group, seed):
    """Return a program with every construct of one file. With seed 0 they have no surroundings."""
    pieces = [piece_of(construct, seed, plain=seed == 0) for construct in CONSTRUCTS if construct.group == group]
    return program_of(pieces, MAINS[(seed + 1) % len(MAINS)])


def mixed(seed, count=6, refusable=0.5):
    """Return a program of `count` constructs that must compile.

    `refusable` is the chance that it also has a construct which may be refused. There is never more than one, because
    its error would hide what became of the others.
    """
    choose = random.Random(seed)
    left_out = {tag for tag, chance in (("slow", 0.05), ("c++20", 0.25)) if choose.random() > chance}
    pool = [construct for construct in CONSTRUCTS if not construct.tags & left_out]
    chosen = choose.sample([construct for construct in pool if construct.must_compile], count)
    if choose.random() < refusable:
        chosen.append(choose.choice([construct for construct in pool if not construct.must_compile]))
    choose.shuffle(chosen)
    return program_of([piece_of(construct, seed) for construct in chosen], choose.choice(MAINS))
