"""Seeded stories of a heavy header and a source that are edited, made of what crosses the edge of a PCH."""

import dataclasses
import itertools
import random
import zlib
from dataclasses import dataclass
from typing import NamedTuple

ONLY_NOTHING = ("",)


@dataclass(frozen=True)
class Feature:
    """Something that is set up on one side of the edge and shows on the other.

    Each tuple has alternatives, and any choice of them compiles in every dialect. `value` is what the kernel stores.
    """

    name: str
    value: str
    before_include: tuple[str, ...] = ONLY_NOTHING
    header: tuple[str, ...] = ONLY_NOTHING
    end_of_header: tuple[str, ...] = ONLY_NOTHING
    define_macro: tuple[str, ...] = ONLY_NOTHING
    after_include: tuple[str, ...] = ONLY_NOTHING
    warns: bool = False


# A change on the header's side needs another PCH. One on the source's side is what a PCH is meant to survive.
HEADER_SIDE = ("before_include", "header", "end_of_header")
SOURCE_SIDE = ("define_macro", "after_include")


def branch(condition, name):
    return f"{condition}\nenum {{ {name} = 21 }};\n#else\nenum {{ {name} = 34 }};\n#endif"


RECORD = "struct Record { char flag; long long count; short tail; };"
IDLE = "__device__ int idle() { int unused; return __LINE__; }"
RANK = """struct Token {};
template <class T> __device__ int rank_of(T) { return 40; }
template <class T> __device__ int ranked(T item) { return rank_of(item) + 1; }
"""
COST = """template <class T> __device__ int cost() { return 60; }
template <class T> struct Traits { static __device__ int lanes() { return 2; } };
template <class T> __device__ int total() { return cost<T>() * Traits<T>::lanes(); }
"""

FEATURES = (
    Feature(
        "packing that is left open",
        value="sizeof(Record)",
        end_of_header=("#pragma pack(2)", "#pragma pack(push, 1)", '_Pragma("pack(4)")'),
        after_include=(RECORD, f"{RECORD}\n#pragma pack()", f"#pragma pack()\n{RECORD}", f"struct Other;\n{RECORD}"),
    ),
    Feature(
        "an overload after the includes",
        value="ranked(Token()) + 100 * first_rank()",
        header=(
            RANK + "inline __device__ int first_rank() { return ranked(Token()); }",
            RANK + "static __device__ int first_rank() { return 2 * ranked(Token()); }",
        ),
        after_include=(
            "",
            "__device__ int rank_of(Token) { return 50; }",
            "inline __device__ int rank_of(const Token &) { return 55; }",
        ),
    ),
    Feature(
        "a macro that is tested where a scan of the text can miss it",
        value="veiled",
        header=(
            '#define HOUR "h"\ntypedef char Unit[sizeof(HOUR"(s")];\n' + branch("#ifdef VEILED", "veiled"),
            "#define IS_SET defined\n#define ASK(a, b) IS_SET(a##b)\n" + branch("#if ASK(VEI, LED)", "veiled"),
        ),
        define_macro=("", "VEILED"),
    ),
    Feature(
        "a specialisation after the includes",
        value="total<short>() + 1000 * short_total()",
        header=(
            COST + "inline __device__ int short_total() { return total<short>(); }",
            COST + "static __device__ int short_total() { return total<short>() + total<char>(); }",
        ),
        after_include=(
            "",
            "template <> __device__ int cost<short>() { return 70; }",
            "template <> __device__ int Traits<short>::lanes() { return 4; }",
        ),
    ),
    Feature(
        "a header that defines static_assert",
        value="sizeof(Checked)",
        header=(
            "#define static_assert(holds) char proof[(holds) ? 3 : -1]\n#define PROVE(x) static_assert(x)",
            "#define static_assert(holds, name, why) char name[(holds) ? 5 : -1]\n"
            "#define PROVE(x) static_assert(x, proof, 0)",
        ),
        after_include=("struct Checked { PROVE(sizeof(int) == 4); };", "struct Checked { int first; PROVE(1); };"),
    ),
    Feature(
        "a macro that is tested or pasted",
        value="mode",
        before_include=("", "#ifndef MODE_A\n#define MODE_A 3\n#endif"),
        header=(
            branch("#if defined(MODE_A) && MODE_A > 1", "mode"),
            "#define MODE(letter) MODE_##letter\n" + branch("#if MODE(A) == 2", "mode"),
            branch("#ifndef MO\\\nDE_A", "mode"),
            "#define SPELL(x) #x\n#define TEXT(a, b) QUOTE(a##b)\n#define QUOTE(x) SPELL(x)\n"
            "enum { mode = sizeof(TEXT(MOD, E_A)) };",
        ),
        define_macro=("", "MODE_A=2", "MODE_A=100"),
    ),
    Feature(
        "a macro that is undefined or redefined",
        value="STEP",
        header=(
            "#undef STEP",
            "#undef STEP\n#define STEP 6",
            "#ifdef STEP\n#undef STEP\n#define STEP 7\n#endif",
            "#ifndef STEP\n#define STEP 8\n#endif",
        ),
        define_macro=("", "STEP=4"),
        after_include=("#ifndef STEP\n#define STEP 9\n#endif", "#undef STEP\n#define STEP 10"),
    ),
    Feature(
        "warnings, line numbers and internal symbols",
        value="__LINE__ + 1000 * idle() + ++calls",
        before_include=("", "/* A comment\n   of two lines. */"),
        header=("static __device__ int calls = __LINE__;", "namespace { __device__ int calls; }"),
        end_of_header=("#pragma nv_diag_suppress 177", "#pragma nv_diagnostic push\n#pragma nv_diag_suppress 177"),
        after_include=(
            IDLE,
            f"#pragma nv_diag_default 177\n{IDLE}",
            f'#include "library.h"\n#line 500\n{IDLE}',
        ),
        warns=True,
    ),
)

# Their number shares no factor with that of the features, so that each feature comes to lead in each dialect.
DIALECTS = ("c++17", "c++20", "c++11", "c++14", None, "c++03", "c++17")

MISTAKES = (
    "__device__ int wrong() { return undeclared; }",
    "struct Owned { int again; };",
    "__device__ int wrong() { return member_of(1); }",
    "#error This source is not finished.",
    '#include "absent.h"',
    "#if GAIN > 0\ntypedef char Negative[-GAIN];\n#endif",
)

COMMON_HEADER = """struct Owned { int member; };
template <class T> __device__ int member_of(T item) { return item.member; }
#if __cplusplus >= 201103L
template <class... T> constexpr __device__ int dialect() { return __cplusplus + sizeof...(T); }
#else
inline __device__ int dialect() { return 3; }
#endif"""


class Build(NamedTuple):
    """`options` are fields of ProgramOptions."""

    source: str
    options: dict
    must_fail: bool


class Stage(NamedTuple):
    """Builds that see the same files. `files` maps the paths to write before them to their text."""

    files: dict[str, str]
    builds: list[Build]


class Scenario(NamedTuple):
    title: str
    target: str
    stages: list[Stage]


def scenario_of(seed):
    return Author(seed).scenario()


def lines(*parts):
    return "".join(f"{part}\n" for part in parts if part)


class Author:
    """Writes one scenario. Its first feature leads: the edits go through all of that one's alternatives.

    The seeds take the features in turn for that part, so that a short run leaves none to chance.
    """

    def __init__(self, seed):
        self.random = random.Random(seed)
        lead = FEATURES[seed % len(FEATURES)]
        others = [feature for feature in FEATURES if feature is not lead]
        # In the first turn each feature is alone, so that one fault cannot hide another.
        is_first_turn = seed < len(FEATURES)
        company = 0 if is_first_turn else self.random.randint(1, 4)
        self.features = [self.shuffled(feature) for feature in (lead, *self.random.sample(others, company))]
        self.dialect = DIALECTS[seed % len(DIALECTS)]
        self.mistake = MISTAKES[seed % len(MISTAKES)]
        self.target = self.random.choice(("ptx", "ptx", "cubin", "ltoir"))
        self.has_many_files = self.random.random() < 0.5
        # A source gets no PCH if any of its headers gives a warning.
        warns = any(feature.warns for feature in self.features)
        self.has_small_header = self.random.random() < 0.4 and not is_first_turn and not warns
        self.lineinfo = self.random.random() < 0.2
        self.small_headers = {}
        self.edits = itertools.count(1)

    def shuffled(self, feature):
        alternatives = {slot: getattr(feature, slot) for slot in HEADER_SIDE + SOURCE_SIDE}
        reordered = {slot: tuple(self.random.sample(texts, len(texts))) for slot, texts in alternatives.items()}
        return dataclasses.replace(feature, **reordered)

    def chosen(self, slot):
        return [getattr(feature, slot)[0] for feature in self.features]

    def change(self, position, slots):
        """Move a feature on to its next alternatives."""
        feature = self.features[position]
        rotated = {slot: getattr(feature, slot)[1:] + getattr(feature, slot)[:1] for slot in slots}
        self.features[position] = dataclasses.replace(feature, **rotated)

    def change_any(self, slots):
        self.change(self.random.randrange(len(self.features)), [self.random.choice(slots)])

    def scenario(self):
        title = f"{'; '.join(feature.name for feature in self.features)} ({self.dialect}, {self.target})"
        first = self.first_stage()
        return Scenario(title, self.target, [first, self.stage_after_header_edit(first.builds[-1])])

    def first_stage(self):
        # The first build is plain, the second makes the PCH, and the rest can reuse it.
        builds = [self.build(), self.build(), self.build(self.mistake)]
        lead = self.features[0]
        for _ in range(max(len(lead.define_macro), len(lead.after_include))):
            self.change(0, SOURCE_SIDE)
            if len(self.features) > 1:
                self.change_any(SOURCE_SIDE)
            builds.append(self.build())
        return Stage(self.bulk() | self.small_headers | self.library(revision=1), builds)

    def stage_after_header_edit(self, last_build):
        """The last build comes again unchanged, so that whatever is stale has its chance to answer."""
        self.change(0, HEADER_SIDE)
        if len(self.features) > 1:
            self.change_any(HEADER_SIDE)
        builds = [last_build, self.build()]
        self.change(0, SOURCE_SIDE)
        builds.append(self.build())
        return Stage(self.small_headers | self.library(revision=2), builds)

    def bulk(self):
        """This makes the header count as heavy, and takes almost no time to compile."""
        if not self.has_many_files:
            return {"include/bulk.h": f"// {'-' * 1000}\n" * 1100}
        parts = {f"include/part{number}.h": f"struct Part{number};\n" for number in range(160)}
        includes = [f'#include "{path.removeprefix("include/")}"' for path in parts]
        return parts | {"include/bulk.h": lines(*includes)}

    def library(self, revision):
        text = lines(
            "#pragma once",
            '#include "bulk.h"',
            f"enum {{ revision = {revision} }};",
            COMMON_HEADER,
            *self.chosen("header"),
            *self.chosen("end_of_header"),
        )
        return {"include/library.h": text}

    def build(self, mistake=""):
        edit = next(self.edits)
        after_include = lines(*self.chosen("after_include"))
        if self.has_small_header:
            # The edge then lies between two includes.
            name = f"small-{zlib.crc32(after_include.encode()):08x}.h"
            self.small_headers[f"include/{name}"] = after_include
            after_include = f'#include "{name}"'
        values = [f"{edit} * GAIN + revision", "dialect()", *(feature.value for feature in self.features)]
        source = lines(
            *self.chosen("before_include"),
            "#include <library.h>",
            after_include,
            mistake,
            'extern "C" __global__ void report(int *out) {',
            *(f"    out[{index}] = {value};" for index, value in enumerate(values)),
            "}",
        )
        options = {
            # A front end gives each source its own name.
            "name": f"report_{edit // 2}.cu",
            "arch": "sm_80",
            "std": self.dialect,
            "include_path": "include",
            # No header can see GAIN, so its values may share a PCH. With pch=True they cannot, so it changes seldom.
            "define_macro": [f"GAIN={1 + edit // 3}", *filter(None, self.chosen("define_macro"))],
            "lineinfo": self.lineinfo,
            # Without this, the names of internal symbols differ from process to process.
            "frandom_seed": "1",
        }
        return Build(source, options, must_fail=bool(mistake))
