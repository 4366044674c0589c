"""`groupmm.jax` against JAX's own operations."""

import functools
import os
import subprocess
import sys

import numpy
import pytest

import groupmm

# The tests share the GPU with PyTorch, and `shard_map` needs several devices.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
jax = pytest.importorskip("jax")
jax.config.update("jax_num_cpu_devices", 2)
jnp, P = jax.numpy, jax.P
ragged_dot, moe = groupmm.jax.ragged_dot, groupmm.jax.moe

# It has empty groups, and leaves 5 of the 32 rows spare.
SIZES = numpy.array([9, 0, 17, 1, 0], numpy.int32)
E, H, INNER, T = 4, 16, 8, 12


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def platform(request):
    if request.param == "gpu":
        request.getfixturevalue("gpu")
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param


def integers(*shape, dtype="float32", seed=0):
    """Their products and sums are exact in every type here."""
    return jnp.asarray(numpy.random.default_rng([seed, *shape]).integers(-2, 3, shape), dtype)


def normal(*shape):
    return jnp.asarray(numpy.random.default_rng(shape).standard_normal(shape) / 2, "float32")


def with_gradients(function, *arguments):
    value, backward = jax.vjp(function, *arguments)
    return value, backward(integers(*value.shape, dtype=value.dtype, seed=1))


def assert_same(found, expected, tolerance=0):
    def compare(a, b):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = numpy.asarray(a, "float32"), numpy.asarray(b, "float32")
        numpy.testing.assert_allclose(a, b, rtol=0, atol=tolerance * abs(b).max(initial=0))

    jax.tree.map(compare, found, expected)


def assert_as_in_jax(use, *arguments):
    assert_same(*(jax.jit(functools.partial(use, it))(*arguments) for it in (ragged_dot, THEIRS)))


THEIRS = jax.lax.ragged_dot


@pytest.mark.usefixtures("platform")
@pytest.mark.parametrize(
    ("lhs", "rhs", "preferred"),
    [
        ("bfloat16", "bfloat16", None),
        ("float16", "float16", None),
        ("float32", "float32", None),
        ("bfloat16", "bfloat16", "float32"),
        ("float16", "float16", "float32"),
        ("bfloat16", "float32", "float32"),
        ("float32", "float32", "bfloat16"),
    ],
)
def test_values_and_gradients_are_those_of_jax(lhs, rhs, preferred):
    def use(dot, a, b):
        return with_gradients(lambda a, b: dot(a, b, SIZES, None, preferred), a, b)

    assert_as_in_jax(use, integers(32, 24, dtype=lhs), integers(5, 24, 16, dtype=rhs))


@pytest.mark.usefixtures("platform")
def test_spare_rows_give_zeros_whatever_they_hold():
    lhs, rhs = integers(32, 24), integers(5, 24, 16)
    expected = with_gradients(lambda a, b: THEIRS(a, b, SIZES), lhs, rhs)
    poisoned = lhs.at[27:].set(jnp.nan)
    assert_same(with_gradients(lambda a, b: ragged_dot(a, b, SIZES), poisoned, rhs), expected)


@pytest.mark.usefixtures("platform")
@pytest.mark.parametrize(("m", "k", "n"), [(0, 8, 8), (4, 0, 8), (4, 8, 0)])
def test_empty_is_valid(m, k, n):
    lhs, rhs, sizes = integers(m, k), integers(2, k, n), jnp.array([0, m])
    found = with_gradients(lambda a, b: ragged_dot(a, b, sizes), lhs, rhs)
    assert_same(found, (jnp.zeros((m, n)), (jnp.zeros_like(lhs), jnp.zeros_like(rhs))))


@pytest.mark.usefixtures("platform")
def test_an_f32_cotangent_need_not_fit_f16():
    lhs, rhs = jnp.full((1, 8), 2**-10, "float16"), jnp.full((1, 8, 8), 2**-10, "float16")
    loss = lambda a: 2.0**20 * ragged_dot(a, rhs, [1], None, "float32").sum()  # noqa: E731
    assert_same(jax.grad(loss)(lhs), jnp.full_like(lhs, 2**13))


@pytest.mark.usefixtures("platform")
def test_second_derivatives():
    lhs, rhs = integers(32, 8), integers(5, 8, 16)
    owners = (numpy.arange(32)[:, None] >= SIZES.cumsum()).sum(1)

    def second(dot):
        def first(a, b):
            da, db = jax.grad(lambda a, b: (dot(a, b, SIZES) ** 2).sum(), (0, 1))(a, b)
            return (da * lhs).sum() + (db * rhs).sum()

        return jax.jit(jax.grad(first, (0, 1)))(lhs, rhs)

    def dense(a, b, _):
        return jnp.einsum("mk,mg,gkn->mn", a, jax.nn.one_hot(owners, 5), b)

    with jax.default_matmul_precision("highest"):
        assert_same(second(ragged_dot), second(dense))


@pytest.mark.usefixtures("platform")
@pytest.mark.parametrize("axes", [(0, 0, 0), (1, None, None), (None, 3, 0)])
def test_vmap(axes):
    pairs = [integers(2, 32, 8), integers(2, 5, 8, 16), jnp.stack([SIZES, SIZES[::-1]])]
    a, b, sizes = (
        x[0] if at is None else jnp.moveaxis(x, 0, at) for x, at in zip(pairs, axes, strict=True)
    )

    def looped(*given):
        def entry(i):
            return [x if at is None else x.take(i, at) for x, at in zip(given, axes, strict=True)]

        return jnp.stack([THEIRS(*entry(i)) for i in range(2)])

    found = with_gradients(lambda a, b: jax.vmap(ragged_dot, axes)(a, b, sizes), a, b)
    assert_same(found, with_gradients(lambda a, b: looped(a, b, sizes), a, b))


def mesh_of(kind):
    return jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices("cpu")[:2])


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_sums_the_gradient_of_replicated_weights(check_vma):
    mesh = mesh_of(jax.sharding.AxisType.Auto)
    specs = {"in_specs": (P("d"), P(), P("d")), "out_specs": P("d")}
    sizes = jnp.concatenate([SIZES, SIZES[::-1]])

    def use(dot, a, b):
        sharded = jax.shard_map(dot, mesh=mesh, **specs, check_vma=check_vma and dot is ragged_dot)
        return with_gradients(lambda a, b: sharded(a, b, sizes), a, b)

    assert_as_in_jax(use, integers(64, 8), integers(5, 8, 16))


def test_out_sharding():
    lhs, rhs = integers(32, 8), integers(5, 8, 16)
    expected = with_gradients(lambda a, b: THEIRS(a, b, SIZES), lhs, rhs)
    with jax.set_mesh(mesh_of(jax.sharding.AxisType.Explicit)):
        dot = jax.jit(lambda a, b: ragged_dot(a, b, SIZES, out_sharding=P("d")))
        value, backward = jax.vjp(dot, jax.reshard(lhs, P("d")), jax.reshard(rhs, P(None, "d")))
        assert value.sharding.spec == P("d", None)
        assert_same((value, backward(jax.reshard(integers(32, 16, seed=1), P("d")))), expected)


@pytest.mark.parametrize(
    ("precision", "default", "allows"),
    [
        (None, None, True),
        (None, "float32", False),
        ("high", "highest", True),
        (jax.lax.Precision.HIGHEST, None, False),
        (("default", "highest"), None, False),
    ],
)
def test_precision_decides_on_tf32(precision, default, allows):
    with jax.default_matmul_precision(default):
        traced = jax.make_jaxpr(lambda a, b: ragged_dot(a, b, SIZES, precision))
        text = str(traced(integers(32, 8), integers(5, 8, 8)))
    assert f'"allow_tf32": {str(allows).lower()}' in text


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"lhs": numpy.zeros((32, 9), "f")}, ValueError, "`lhs`.*9.*`rhs`|`rhs`.*`lhs`.*9"),
        ({"lhs": numpy.zeros((2, 16, 8), "f")}, ValueError, "`lhs` must have 2 dimensions"),
        ({"group_sizes": SIZES[:4]}, ValueError, "`group_sizes`"),
        ({"group_sizes": SIZES.astype("f")}, TypeError, "`group_sizes` is float32"),
        ({"lhs": numpy.zeros((32, 8), "F")}, TypeError, "`lhs` is complex64"),
        ({"preferred_element_type": "int32"}, TypeError, "`preferred_element_type` is int32"),
        ({"group_offset": [1]}, NotImplementedError, "`group_offset`"),
        ({"precision": "BF16_BF16_F32_X3"}, NotImplementedError, "`precision` is BF16"),
    ],
)
def test_bad_arguments_are_refused_as_they_are_traced(changes, error, message):
    arguments = {"lhs": integers(32, 8), "rhs": integers(5, 8, 8), "group_sizes": SIZES} | changes
    with pytest.raises(error, match=message) as caught:
        jax.eval_shape(lambda: ragged_dot(**arguments))
    assert isinstance(caught.value, groupmm.ArgumentError)


@pytest.mark.parametrize("sizes", [numpy.int32([40, 0]), numpy.uint32([2**32 - 1, 2])])
def test_sizes_past_the_rows_fail_on_the_cpu(sizes):
    with jax.default_device(jax.devices("cpu")[0]):
        operands = integers(32, 8), integers(2, 8, 8), sizes
        with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=r"`group_sizes\[0\]`"):
            jax.jit(ragged_dot)(*operands).block_until_ready()


def swiglu(h):
    return jax.nn.silu(h[..., :INNER]) * h[..., INNER:]


def gpt_oss(h):
    gate, up = jnp.minimum(h[..., ::2], 1), jnp.clip(h[..., 1::2], -1, 1)
    return gate * jax.nn.sigmoid(2 * gate) * (up + 1)


def dense_layer(given, ids, activate=swiglu):
    given = jax.tree.map(lambda array: array.astype("float32"), given)
    shares = jnp.einsum("tke,tk->et", jax.nn.one_hot(ids, E), given["expert_weights"])
    h = activate(given["x"] @ given["w_in"] + given["bias_in"][:, None])
    return jnp.einsum("et,eth->th", shares, h @ given["w_out"] + given["bias_out"][:, None])


def layer_inputs(top_k=2):
    """Some ids name no expert."""
    shapes = {"x": (T, H), "w_in": (E, H, 2 * INNER), "w_out": (E, INNER, H)}
    shapes |= {"bias_in": (E, 2 * INNER), "bias_out": (E, H), "expert_weights": (T, top_k)}
    ids = numpy.random.default_rng(0).integers(-1, E + 1, (T, top_k), numpy.int32)
    return {name: normal(*shape) for name, shape in shapes.items()}, jnp.asarray(ids)


def assert_layers_agree(ours, theirs, given, tolerance=1e-5):
    with jax.default_matmul_precision("highest"):
        found, expected = (
            jax.jit(functools.partial(with_gradients, it))(given) for it in (ours, theirs)
        )
        assert_same(found, expected, tolerance)
        # Without gradients it saves nothing, and may take other kernels.
        assert_same(jax.jit(ours)(given), expected[0], tolerance)


@pytest.mark.usefixtures("platform")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2**-6)])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_layer_and_its_gradients(dtype, tolerance, transposed):
    given, ids = layer_inputs()
    given |= {name: it.astype(dtype) for name, it in given.items() if name != "expert_weights"}
    options = {"activation": "gpt_oss", "gate_alpha": 2, "gate_limit": 1, "transposed": transposed}
    # A value beside a clamp's limit may round across it in bf16.
    options, activate = (
        (options, gpt_oss) if dtype == "float32" else ({"transposed": transposed}, swiglu)
    )

    def ours(given):
        stored = {name: given[name].mT for name in ("w_in", "w_out") if transposed}
        return moe(**given | stored, expert_ids=ids, **options)

    assert_layers_agree(
        ours, lambda it: dense_layer(it, ids, activate).astype(dtype), given, tolerance
    )


@pytest.mark.usefixtures("platform")
def test_the_layer_on_sorted_rows():
    given, sizes = layer_inputs(top_k=1)[0], jnp.array([5, 0, 4, 1])
    ids = jnp.array([0] * 5 + [2] * 4 + [3] + [-1] * 2)[:, None]

    def ours(given):
        return moe(**given | {"expert_weights": given["expert_weights"][:, 0]}, group_sizes=sizes)

    assert_layers_agree(ours, lambda it: dense_layer(it, ids), given)


@pytest.mark.usefixtures("platform")
def test_the_layer_under_vmap_and_checkpoint():
    given, ids = layer_inputs()
    given["x"] = normal(3, T, H)

    def over_batches(layer):
        return lambda it: jax.vmap(jax.checkpoint(lambda x: layer(it | {"x": x})))(it["x"])

    layers = lambda it: moe(**it, expert_ids=ids), lambda it: dense_layer(it, ids)
    assert_layers_agree(*map(over_batches, layers), given)


def test_the_layer_with_its_experts_on_two_devices():
    given, ids = layer_inputs()
    specs = dict.fromkeys(given, P("d")) | {"x": P(), "expert_weights": P()}

    @jax.shard_map(mesh=mesh_of(jax.sharding.AxisType.Auto), in_specs=(specs,), out_specs=P())
    def ours(own):
        expert_map = jnp.arange(E) - E // 2 * jax.lax.axis_index("d")
        return jax.lax.psum(moe(**own, expert_ids=ids, expert_map=expert_map), "d")

    assert_layers_agree(ours, lambda it: dense_layer(it, ids), given)


def test_frozen_weights_get_no_gradient():
    given, ids = layer_inputs()
    gradient = jax.grad(lambda x: moe(**given | {"x": x}, expert_ids=ids).sum())
    assert '"outputs": ["x"]' in str(jax.make_jaxpr(gradient)(given["x"]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation": "swish"}, '`activation` is "swish", but must be one of .*swiglu'),
        ({"gate_alpha": 2}, "`gate_alpha`"),
        ({"gate_limit": float("nan")}, "`limit` is NaN"),
        ({"group_sizes": [3] * E}, "exactly one of `expert_ids` and `group_sizes`"),
        ({"w_out": numpy.zeros((E, INNER, H + 1), "f")}, "`w_out`"),
        ({"w_in": None}, "`w_in`"),
    ],
)
def test_a_bad_layer_is_refused_as_it_is_traced(changes, message):
    given, ids = layer_inputs()
    with pytest.raises(groupmm.ArgumentValueError, match=message):
        jax.eval_shape(lambda: moe(**given | changes, expert_ids=ids))


def test_an_exported_program_runs_without_pytorch(tmp_path):
    pytest.importorskip("flatbuffers")
    platforms, checks = (
        ["cpu", "cuda", "rocm"],
        [jax.export.DisabledSafetyCheck.custom_call("groupmm")],
    )
    operands = integers(32, 8), integers(5, 8, 8), SIZES
    exported = jax.export.export(jax.jit(ragged_dot), platforms=platforms, disabled_checks=checks)
    (tmp_path / "program").write_bytes(exported(*operands).serialize())
    script = """
import sys
sys.modules["torch"] = None
import jax, groupmm.jax
program = jax.export.deserialize(open(sys.argv[1], "rb").read())
print(program.call(*(jax.numpy.ones(it.shape, it.dtype) for it in program.in_avals)).sum())
"""
    command = [sys.executable, "-c", script, tmp_path / "program"]
    assert subprocess.check_output(command, text=True) == f"{5.0 * 8 * 8}\n"
