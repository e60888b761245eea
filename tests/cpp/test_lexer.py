"""The C++ lexer: examples, g++ and NVRTC as oracles, and hostile text."""

import pathlib
import random
import re
import shutil
import subprocess
import time
import timeit
import tracemalloc

import pytest
from support import KERNEL, build, needs

from cudalink.cpp import lexer
from cudalink.cpp.scan import scan


def spellings(text):
    return [token.text for token in lexer.tokens(text)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"a/*b*/c//d\\\ne\nf", [b"a", b"c", b"\n", b"f"]),
        (b"/\\\n* a *\\\r\n/ b /*/ c", [b"b"]),
        (b"wo\\\r\n\\\nrd$ \xc3\xa9", [b"word$", b"\xc3\xa9"]),
        (b"1'000 .5e+3f 0x1p-2 1+2 u8'a'", [b"1'000", b".5e+3f", b"0x1p-2", b"1", b"+", b"2", b"u8'a'"]),
        (rb"""L"a\"//" '\'' "\\" b""", [rb'L"a\"//"', rb"'\''", rb'"\\"', b"b"]),
        (b'COLOR"(x" y', [b"COLOR", b'"(x"', b"y"]),
        (b'""R"(x" y', [b'""', b"R", b'"(x"', b"y"]),
        (b'u8R"a(\n)" )a\\\n" )a" b', [b'u8R"a(\n)" )a\\\n" )a"', b"b"]),
        (b"don't /*\na", [b"don", b"'t /*", b"\n", b"a"]),
        (b"%:%: ## %: <<", [b"##", b"##", b"#", b"<", b"<"]),
        (b"#include <a//b>", [b"#", b"include", b"<a//b>"]),
        (b'__has_include ("a\\") < b', [b"__has_include", b"(", b'"a\\"', b")", b"<", b"b"]),
    ],
)
def test_tokens(text, expected):
    assert spellings(text) == expected


def test_without_text_leaves_what_blanking_leaves():
    text = b'a /* " */ b / c // \'\n1\'000 R"x(")x" d \'"\' "/*" e/'
    assert lexer.without_text(text).split() == lexer.blanked(text).split()


def test_directives_and_their_offsets():
    text = b'\xef\xbb\xbf/*\n*/ %: inc\\\r\nlude <a//b> // c\r\n#if a/*\n*/b\n#\nx; /*\n*/ #no\n## no\n# 7 "f"\n#endif'
    found = [(each.name, each.operand, text[each.start : each.end]) for each in lexer.directives(text)]
    assert found == [
        (b"include", b"<a//b>", b"%: inc\\\r\nlude <a//b> // c\r\n"),
        (b"if", b"a b", b"#if a/*\n*/b\n"),
        (b"", b"", b"#\n"),
        (b"", b'7 "f"', b'# 7 "f"\n'),
        (b"endif", b"", b"#endif"),
    ]
    assert list(lexer.leading_directives(text)) == list(lexer.directives(text))[:3]


def test_leading_directives_leave_the_rest_unread():
    text = b"#pragma once\nint" + b" a;" * 10_000_000
    start = time.process_time()
    assert [directive.operand for directive in lexer.leading_directives(text)] == [b"once"]
    assert time.process_time() - start < 0.2


def test_blanked_keeps_lines_and_columns():
    assert lexer.blanked(b'#include <a//b>\nf(1\'0, "x", R"(\n)"); /* a\nb */ c') == (
        b"#include <a//b>\nf(1'0,    ,    \n  );     \n     c"
    )


PIECES = [
    *(" ", " ", "\t", "\n", "\n", "\r\n", "\\\n", "\\\r\n", "\\", "/", "*", "//", "/*", "*/", "*/", "(", ")", "+", "."),
    *('"', "'", '"', "'", 'R"(', ')"', ')"', 'R"a(', ')a"', "R", "u8", "L", "COLO", "$", "e", "1", "1'0", "0x1p"),
    *(" X ", " X ", " X ", "\n#define M@ ", "\n %: define M@ ", "\n/**/#/**/define/**/M@ ", " #define M@ "),
]


def generated(seed, pieces=PIECES):
    """Some pieces at random, with splices put anywhere. Each @ becomes a number of its own."""
    chance = random.Random(seed)
    text = "".join(piece.replace("@", str(number)) for number, piece in enumerate(chance.choices(pieces, k=30)))
    return "".join(letter + "\\\n" * (chance.random() < 0.03) for letter in text).encode() + b"\n// */\n"


def defined_in(text):
    return {spellings(directive.operand)[0] for directive in lexer.directives(text) if directive.name == b"define"}


def code_of(text):
    code = bytearray(text)
    for directive in lexer.directives(text):
        code[directive.start : directive.end] = b"\n" * (directive.end - directive.start)
    return bytes(code)


@needs(shutil.which("g++"), "g++")
def test_the_lexer_agrees_with_gcc():
    compared = 0
    for seed in range(400):
        text = generated(seed)
        pathlib.Path("a.cpp").write_bytes(text)
        command = ["g++", "-std=c++17", "-E", "-DX=EXPANDED", "a.cpp"]
        code = subprocess.run(command, capture_output=True, check=False)
        # g++ allows spaces between a splice's backslash and its newline, where NVRTC does not.
        if code.returncode or re.search(rb"\\[ \t]+\r?\n", text):
            continue
        # Releases of g++ differ on a raw string that runs past the end of a directive's line.
        if any(b"\n" in directive.operand for directive in lexer.directives(text)):
            continue
        macros = subprocess.run([*command, "-dM"], capture_output=True, check=True)
        assert defined_in(text) == set(re.findall(rb"(?m)^#define (M\d+)", macros.stdout)), text
        assert spellings(code_of(text)).count(b"X") == code.stdout.count(b"EXPANDED"), text
        compared += 1
    assert compared > 150


@pytest.mark.parametrize(
    "text",
    [
        "// a \\\n#define M1",
        "// a \\ \n#define M1",
        "\f%:def\\\nine M1",
        '#define M2 R"(\n#define M1\n)"',
        '#define M2 COLOR"(x"\n#define M1',
        '#define M2 ""R"("\n#define M1',
        "#define M2 1'0 /*\n#define M1\n*/",
        "#if 0\ndon't /*\n#endif\n#define M1",
    ],
)
def test_the_lexer_agrees_with_nvrtc(text):
    code = build(f"{text}\n#ifdef M1\n__device__ int is_defined;\n#endif\n{KERNEL}", "ptx", std="c++17").code
    assert (b"M1" in defined_in(text.encode())) == (b"is_defined" in code)


def directives_from_tokens(text):
    """The start and the end of each directive, found the slow way."""
    spans = []
    line = []
    for token in [*lexer.tokens(text), lexer.Token("newline", b"", len(text), len(text))]:
        line.append(token)
        if token.kind == "newline":
            if line[0].text == b"#":
                spans.append((line[0].start, token.end))
            line = []
    return spans


def test_the_fast_paths_agree_with_the_tokens_on_any_text():
    pieces = [*PIECES, "#", "%:", "##", "\n#if ", "\n#include ", "<", ">", "\0", "\r", "é"]
    for seed in range(3000):
        text = generated(seed, pieces)[: seed % 200]
        found = list(lexer.directives(text))
        assert [(each.start, each.end) for each in found] == directives_from_tokens(text), text
        leading = list(lexer.leading_directives(text))
        assert leading == found[: len(leading)], text
        assert [len(line) for line in lexer.blanked(text).split(b"\n")] == [len(line) for line in text.split(b"\n")]


HOSTILE = [
    *(
        b"\\\n",
        b"\\",
        b"/",
        b"/*",
        b"*\\\n",
        b"/**/",
        b"\n/*",
        b" ",
        b"\n",
        b"#",
        b"%",
        b"'",
        b'"',
        b'"\\',
        b"a",
        b"a+",
    ),
    *(b"1'", b"1e", b'R"', b'R"(', b'R"a()"', b'R"()"', b"u\\\n", b"#include <", b"\n#if (<", b"\n#define A(", b",<"),
    *(b"__has_include(", b"__has_include(<", b"__has_include(<a>)", b"if ", b"define ", b"include "),
]


@pytest.mark.parametrize("start", [b"", b"#if ", b"#define A("])
def test_hostile_text_takes_linear_time(start):
    def lex(text):
        lexer.blanked(text)
        list(lexer.directives(text))
        list(lexer.leading_directives(text))
        scan({"text": text + b' __has_include("a") __TIME__'}, frozenset())

    def seconds(text):
        # timeit turns off the garbage collector, whose pauses depend on the tests that ran before.
        return timeit.timeit(lambda: lex(text), timer=time.process_time, number=1)

    for piece in HOSTILE:
        assert seconds(start + piece * 16_000) < 24 * seconds(start + piece * 2_000) + 0.1, piece


@pytest.mark.parametrize("piece", [b"a 1 ", b"/* * ", b'"\\"', b"\\\n"])
def test_passing_over_code_takes_no_memory(piece):
    text = piece * 200_000
    list(lexer.directives(piece))
    tracemalloc.start()
    try:
        list(lexer.directives(text))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < len(text)
