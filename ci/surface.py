"""Compare the public surface with its record in api/, which has a line for each promise.

A line that is gone would break a program written for an earlier release. New ones are recorded with
--update. It reads the installed package and command, and the output of `cargo doc`.
"""

import argparse
import html
import importlib
import inspect
import json
import os
import pkgutil
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args, get_origin

from clang.cindex import CursorKind, Index
from typing_extensions import Unpack

import groupmm

ROOT = Path(__file__).parents[1]


def rust() -> Iterator[str]:
    """Signatures, fields, variants and implemented traits, as the reference shows them."""

    def text(markup: str) -> str:
        markup = re.sub(r"<summary.*?</summary>", "", markup).replace("<div", " <div")
        return " ".join(html.unescape(re.sub(r"<.*?>", "", markup)).split())

    folder = ROOT / "target/doc/groupmm"
    for page in folder.rglob("*.*.html"):
        name = "::".join([*page.parent.relative_to(folder).parts, page.stem.partition(".")[2]])
        if name in ("bf16", "f16"):  # their members are the half crate's
            yield name
            continue
        own = page.read_text().partition('<h2 id="blanket-implementations"')[0]
        inherent, _, traits = re.sub(r'<h2 id="(trait|synthetic)-impl', "\0", own).partition("\0")
        for declaration in re.findall(r'<pre class="rust item-decl">(.*?)</pre>', inherent, re.S):
            # More members may come only if it is not exhaustive.
            whole = text(declaration).partition(" = _;")[0]  # a limit may rise
            yield f"{name}: {whole.partition(' {')[0] if 'non_exhaustive' in whole else whole}"
        members = r'class="code-header">(.*?)</h\d>|class="structfield.*?<code>(.*?)</code>'
        for found in re.findall(members, inherent, re.S):
            if not (member := text("".join(found))).startswith("impl"):
                yield f"{name}: {member}"
        for variant, field in re.findall(r'id="variant.(\w+).field.*?<code>(.*?)</code>', inherent):
            yield f"{name}: {variant} has {text(field)}"
        for header in map(text, re.findall(r'<h3 class="code-header">(.*?)</h3>', traits, re.S)):
            # Which other automatic traits there are depends on the compiler.
            if not re.search(r"!|\b(Freeze|\w*Unpin|\w*UnwindSafe|StructuralPartialEq)\b", header):
                yield f"{name}: {header}"


def c() -> Iterator[str]:
    header = ROOT / "include/groupmm.h"
    builtins = subprocess.check_output(["cc", "-print-file-name=include"], text=True).strip()
    unit = Index.create().parse(str(header), ["-isystem", builtins])
    for node in unit.cursor.walk_preorder():
        if node.location.file is None or node.location.file.name != str(header):
            continue
        if node.kind == CursorKind.FUNCTION_DECL:
            yield f"{node.spelling}: {node.type.spelling}"
        elif node.kind == CursorKind.ENUM_CONSTANT_DECL:
            yield f"{node.spelling} = {node.enum_value}"
        elif node.kind == CursorKind.FIELD_DECL:
            owner, offset = node.semantic_parent, node.get_field_offsetof() // 8
            yield f"{owner.spelling}.{node.spelling}: {node.type.spelling} at {offset}"
            # Only one that carries its size may grow.
            if offset == 0 and node.spelling != "struct_size":
                yield f"{owner.spelling} has {owner.type.get_size()} bytes"
    source = header.read_text()
    yield from re.findall(r"^#define (GROUPMM_\w+) ", source, re.M)
    defaults = re.findall(r"^#define GROUPMM_OPTIONS_INIT {(.*)}", source, re.M)[0].split(", ")
    yield from (f"GROUPMM_OPTIONS_INIT[{place}] = {value}" for place, value in enumerate(defaults))


def parameters(name: str, function: Any) -> Iterator[str]:
    """Another optional parameter at the end adds a line, and any other change alters one."""
    given = inspect.signature(function).parameters.values()
    required = [p for p in given if p.default is p.empty and "VAR_" not in p.kind.name]
    yield f"{name}({', '.join('*' * (p.kind == p.KEYWORD_ONLY) + p.name for p in required)})"
    for place, parameter in enumerate(given):
        if get_origin(parameter.annotation) is Unpack:
            keywords = inspect.get_annotations(get_args(parameter.annotation)[0])
            yield from (f"{name} takes {keyword}" for keyword in keywords)
        elif parameter not in required:
            is_positional = parameter.kind == parameter.POSITIONAL_OR_KEYWORD
            bare = parameter.replace(annotation=parameter.empty)
            yield f"{name} takes {bare}" + f" as argument {place}" * is_positional


def python() -> Iterator[str]:
    found = (module.name for module in pkgutil.walk_packages(groupmm.__path__, "groupmm."))
    for module in map(importlib.import_module, ["groupmm", *(n for n in found if "._" not in n)]):
        yield module.__name__
        for short in getattr(module, "__all__", ()):
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            yield name
            if inspect.isfunction(value):
                yield from parameters(name, value)
            elif inspect.isclass(value):
                members = dict.fromkeys(inspect.get_annotations(value)) | dict(vars(value))
                for member in members:
                    if member.startswith("_") and member not in ("__init__", "__call__"):
                        continue
                    yield f"{name}.{member}"
                    method = getattr(value, member, None)
                    if inspect.isfunction(method) or inspect.ismethod(method):
                        yield from parameters(f"{name}.{member}", method)


def output_of(*words: str) -> str:
    variables = os.environ | {"GROUPMM_BACKEND": "cpu"}
    return subprocess.check_output(
        [sys.executable, "-m", "groupmm", *words], env=variables, text=True
    )


def reports() -> Iterator[str]:
    """The keys of what those subcommands print that need no file."""
    for line in "devices", "kernels", "check --quick empty_groups", "check --quick --stress 0":
        report = json.loads(output_of(*line.split(), "--json"))
        keys = report[0] if isinstance(report, list) else report
        yield from (f"groupmm {line} --json has {key}" for key in keys)


def command(*words: str) -> Iterator[str]:
    page = output_of(*words, "-h")
    yield re.findall(r"^Usage: (.*)", page, re.M)[0].replace(" [OPTIONS]", "")
    for flag in re.findall(r"^ +((?:-\w, )?--\S+(?: <\w+>)?)", page, re.M):
        yield " ".join(["groupmm", *words, flag])
    for name in () if words else re.findall(r"^  (?!help)([a-z]+)  ", page, re.M):
        yield from command(name)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true", help="record what is new")
    updates, faults = parser.parse_args().update, []
    for surface in rust, c, python, command, reports:
        path, lines = ROOT / f"api/{surface.__name__}.txt", set(surface())
        recorded = set(path.read_text().splitlines())
        faults += [f"{path.name}: a release promised `{line}`" for line in sorted(recorded - lines)]
        if updates:
            path.write_text("".join(f"{line}\n" for line in sorted(lines | recorded)))
        else:
            faults += [f"{path.name}: `{line}` needs --update" for line in sorted(lines - recorded)]
    print(*faults, sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
