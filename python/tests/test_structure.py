"""Which modules may use which names, and that the reference has every public one."""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

import groupmm

PACKAGE = Path(groupmm.__file__).parent
SOURCES = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}
INTEGRATIONS = "compat", "transformers", "_experts_", "distributed"
MADE_BY_CALLS = "Explanation", "QuantizedWeights"  # and never by their constructors
REFERENCE = (Path(__file__).parents[2] / "docs/python.md").read_text()

# Private attributes that are not PyTorch's: Python's, transformers' and Megatron's.
OF_OTHERS = {
    "_apply_gate",
    "_apply_post_expert_norm",
    "_asdict",
    "_experts_implementation",
    "_experts_implementation_internal",
    "_fields",
    "_getframe",
    "_original_source_patterns",
    "_original_target_patterns",
    "_replace",
}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def imports(file, source):
    """The full name of all that it imports."""
    package = ".".join(["groupmm", *Path(file).parent.parts])
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def private_attributes(source, context):
    nodes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    return {node.attr for node in nodes if isinstance(node.ctx, context) and is_private(node.attr)}


def defined_in(sources):
    names = {
        name for source in sources for name in re.findall(r"(?:def |^    )(_\w+)", source, re.M)
    }
    return names.union(*(private_attributes(source, ast.Store) for source in sources))


OURS = defined_in(SOURCES.values())
OF_INTEGRATIONS = defined_in([SOURCES[file] for file in SOURCES if file.startswith(INTEGRATIONS)])


def private_names_of_pytorch(file, source):
    names = [name for name in imports(file, source) if name.split(".")[0] == "torch"]
    found = {name for name in names if any(map(is_private, name.split(".")))}
    return found | private_attributes(source, ast.Load) - OURS - OF_OTHERS


def private_names_of_ours(file, source):
    """`_pytorch` has only PyTorch's names, which a plugin could use too."""
    found = private_attributes(source, ast.Load) - OF_INTEGRATIONS - OF_OTHERS
    for name in imports(file, source):
        top, *inner = name.split(".")
        if top == "groupmm" and not inner[0].startswith((*INTEGRATIONS, "_pytorch")):
            module, _, member = name.rpartition(".")
            is_public = module in ("groupmm", "groupmm.torch")
            if not is_public or member not in importlib.import_module(module).__all__:
                found.add(name)
    return found


def test_one_module_has_the_private_names_of_pytorch():
    users = [file for file, source in SOURCES.items() if private_names_of_pytorch(file, source)]
    assert users == ["_pytorch.py"]
    assert not [x for x in imports("_pytorch.py", SOURCES["_pytorch.py"]) if "groupmm" in x]


def test_the_integrations_use_only_public_calls():
    files = [file for file in SOURCES if file.startswith(INTEGRATIONS)]
    assert {"transformers.py", "compat/punica/ops.py"} < set(files)
    assert {name for file in files for name in private_names_of_ours(file, SOURCES[file])} == set()


@pytest.mark.parametrize(
    ("find", "source"),
    [
        (private_names_of_pytorch, "from torch.utils._pytree import tree_leaves"),
        (private_names_of_pytorch, "torch._C.Generator"),
        (private_names_of_pytorch, "tensor._version"),
        (private_names_of_ours, "from ..torch._call import Options"),
        (private_names_of_ours, "from .. import _native"),
        (private_names_of_ours, "layout._table"),
    ],
)
def test_a_private_name_is_noticed(find, source):
    assert find("compat/new.py", source)


def is_quoted(name):
    return re.search(rf"`{name}[`(]", REFERENCE)


def assert_signature_is_given(name, function):
    written = " ".join(re.findall(rf"`{name}\((.*?)\)`", REFERENCE))
    if "**options" in written:
        written += REFERENCE.partition("### Options")[2].partition("###")[0]
    for parameter in inspect.signature(function).parameters.keys() - {"self"}:
        assert re.search(rf"\b{parameter}\b", written), f"{name} lacks {parameter}"


@pytest.mark.parametrize("suffix", ["", ".torch", ".jax", ".transformers", ".distributed"])
def test_the_reference_has_every_public_name_and_parameter(suffix):
    module = importlib.import_module(f"groupmm{suffix}")
    for name in module.__all__:
        assert is_quoted(name), name
        value = getattr(module, name)
        if inspect.isfunction(value):
            assert_signature_is_given(name, value)
        elif inspect.isclass(value):
            if "__init__" in vars(value) and name not in MADE_BY_CALLS:
                assert_signature_is_given(name, value.__init__)
            for member in {*vars(value), *inspect.get_annotations(value)}:
                assert member.startswith("_") or is_quoted(member), f"{name}.{member}"
                if not member.startswith("_") and callable(method := getattr(value, member, None)):
                    assert_signature_is_given(member, method)


@pytest.mark.parametrize("name", ["blocksparse", "grouped_gemm", "punica", "transformer_engine"])
def test_the_reference_names_what_each_drop_in_has(name):
    assert all(map(is_quoted, [name, *getattr(groupmm.compat, name).__all__]))
