"""Compare the public surface with its record in api/, and fail if it differs.

--update records additions. It refuses whatever would break a program written for an earlier
release. The command and its reports are read from the installed package, and the rest from source.
"""

import argparse
import difflib
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import griffe
from clang.cindex import CursorKind, Index

ROOT = Path(__file__).resolve().parents[1]


def rust() -> Iterator[str]:
    for line in subprocess.check_output(ROOT / "ci/public-api/run.sh", text=True).splitlines():
        # These depend on the compiler, or are private.
        if not re.search(r"^impl.*(!|::(Freeze|\w*Unpin|\w*UnwindSafe|Structural\w+) for )", line):
            yield re.sub(r"\b(core|alloc|std|[\w:]*sealed)::([a-z_]+::)*|\((_, )*_\)$", "", line)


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


def stubs(scope: griffe.Object | griffe.Alias, indent: str = "") -> Iterator[str]:
    """The public members of a module or class, as Python source without annotations."""
    for name, member in sorted(scope.all_members.items()):
        if scope.is_module and name not in (scope.exports or ()):
            continue
        if scope.is_class and name.startswith("_") and name not in ("__init__", "__call__"):
            continue
        if member.is_class:
            yield f"{indent}class {name}:"
            yield from list(stubs(member, f"{indent}    ")) or [f"{indent}    ..."]
        elif member.is_function:
            for parameter in member.parameters:
                parameter.annotation = None
            yield f"{indent}def {member.signature(name=name).partition(' -> ')[0]}: ..."
        else:
            yield f"{indent}{name}: ..."


def python(module: griffe.Module | None = None) -> Iterator[str]:
    """The stubs of each public module, after a comment that names it."""
    if module is None:
        extensions = griffe.load_extensions("unpack_typeddict")
        module = griffe.load("groupmm", search_paths=[ROOT / "python"], extensions=extensions)
    yield from (f"# {module.path}", *stubs(module))
    for name, member in sorted(module.members.items()):
        if not member.is_alias and member.is_module and not name.startswith("_"):
            yield from python(member)


def python_breakages(*records: list[str]) -> Iterator[str]:
    old, new = (dict(re.findall(r"^# (.*)([^#]*)", "\n".join(each), re.M)) for each in records)
    yield from (f"the module {name}" for name in old.keys() - new.keys())
    for name in old.keys() & new.keys():
        modules = (griffe.visit(name, Path(name), record[name]) for record in (old, new))
        for breakage in griffe.find_breaking_changes(*modules):
            yield breakage.explain(griffe.ExplanationStyle.MARKDOWN).lstrip("- ")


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


SURFACES = {surface.__name__: surface for surface in (rust, c, python, command, reports)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true", help="record what is new")
    parser.add_argument("only", nargs="?", choices=SURFACES, help="leave out the others")
    arguments, faults = parser.parse_args(), []
    for name in [arguments.only] if arguments.only else SURFACES:
        path = ROOT / f"api/{name}.txt"
        recorded = path.read_text().splitlines()
        if name == "python":
            lines = list(python())
            broken = list(python_breakages(recorded, lines))
        else:  # each line is a promise
            lines = sorted(set(SURFACES[name]()))
            broken = [f"`{line}`" for line in recorded if line not in lines]
        if broken:
            faults += [f"{path.name}: this breaks {what}" for what in broken]
        elif arguments.update:
            path.write_text("".join(f"{line}\n" for line in lines))
        else:
            added = (line[2:] for line in difflib.ndiff(recorded, lines) if line[0] == "+")
            faults += [f"{path.name}: `{line}` needs --update" for line in added]
    print(*faults, sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
