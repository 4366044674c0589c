import enum
import warnings

import pytest
import torch
from reference import assert_exact, integers
from torch.nn import functional

from groupmm.compat.transformer_engine import _launch, general_grouped_gemm

SPLITS, K, N = [12, 0, 20], 16, 24
DType = enum.Enum("DType", ["kFloat32", "kBFloat16", "kFloat8E4M3"])


def operands(layout, device, dtype=torch.bfloat16):
    """A, B and what they give."""
    weights = [integers(N, K, device=device, dtype=dtype, grad=True) for _ in SPLITS]
    x, dy = ([integers(m, n, device=device, dtype=dtype) for m in SPLITS] for n in (K, N))
    A, B = {"TN": (weights, x), "NN": (weights, dy), "NT": (x, dy)}[layout]
    lefts = [b.T if layout[1] == "T" else b for b in B]
    rights = [a.T if layout[0] == "T" else a for a in A]
    return A, B, [b.double() @ a.detach().double() for a, b in zip(rights, lefts, strict=True)]


def sevens(like, dtype=torch.bfloat16):
    return [torch.full_like(tensor, 7, dtype=dtype) for tensor in like]


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("layout", ["TN", "NN", "NT"])
def test_layouts(device, te_launches, layout, dtype, accumulate):
    A, B, expected = operands(layout, device)
    out = sevens(expected, dtype)
    returned, biases, gelu_inputs = general_grouped_gemm(
        A, B, out, [None] * 3, torch.bfloat16, layout=layout, accumulate=accumulate
    )
    assert returned is out
    assert [x.numel() for x in biases + gelu_inputs] == [0] * 6
    for found, result in zip(out, expected, strict=True):
        assert_exact(found, result + 7 * accumulate)
    te_launches.assert_passes(1, groups=3)


@pytest.mark.parametrize("splits", [list, torch.tensor, lambda _: None])
def test_a_single_output_is_packed_with_its_bias(device, splits):
    A, B, expected = operands("TN", device)
    bias, out = [integers(N, device=device) for _ in SPLITS], A[0].new_full((4, 9, N), 7)
    B[0] = B[0].view(3, 4, K)
    options = {"m_splits": splits(SPLITS), "bias": bias, "use_bias": True, "single_output": True}
    _, returned, _ = general_grouped_gemm(A, B, [out], [None], out.dtype, **options)
    assert all(x is y for x, y in zip(returned, bias, strict=True))
    packed = [y + b for y, b in zip(expected, bias, strict=True)] + [out.new_full((4, N), 7)]
    assert_exact(out.view(-1, N), torch.cat(packed))


def test_the_gradient_of_a_bias(device):
    A, B, expected = operands("NT", device)
    out = sevens(expected, torch.float32)
    _, sums, _ = general_grouped_gemm(A, B, out, layout="NT", grad=True, use_bias=True)
    assert sums[0].dtype == torch.float32
    assert_exact(torch.stack(sums), torch.stack([dy.double().sum(0) for dy in B]))
    assert_exact(torch.stack(out), torch.stack(expected))


@pytest.mark.parametrize("single_output", [False, True])
def test_gelu_follows_the_bias_and_keeps_its_input(device, single_output):
    A, B, results = operands("TN", device)
    bias = [integers(N, device=device) for _ in SPLITS]
    inputs = [y + b for y, b in zip(results, bias, strict=True)]
    inputs = [torch.cat(inputs)] if single_output else inputs
    out = sevens(inputs)
    options = {"bias": bias, "use_bias": True, "single_output": single_output}
    _, _, kept = general_grouped_gemm(A, B, out, m_splits=SPLITS, gelu=True, **options)
    assert_exact(torch.cat(kept), torch.cat(inputs))
    expected = functional.gelu(torch.cat(inputs), approximate="tanh")
    torch.testing.assert_close(torch.cat(out).double(), expected, rtol=2**-8, atol=1e-6)


def test_empty_operands_give_zeros_whatever_their_shape(device):
    nothing = integers(0, device=device)
    out, bias = sevens([integers(4, 8, device=device)]), [nothing.new_ones(8)]
    general_grouped_gemm([nothing], [nothing], out, accumulate=True, bias=bias, use_bias=True)
    assert (out[0] == 7).all()
    general_grouped_gemm([nothing], [nothing], out, bias=bias, use_bias=True)
    assert not out[0].any()
    assert general_grouped_gemm([], [], []) == ([], [], [])


@pytest.mark.parametrize(
    "leading", [[torch.bfloat16], [torch.bfloat16, [torch.empty(1)]]], ids=["2.10", "2.8"]
)
def test_the_arguments_of_older_releases(device, leading):
    A, B, expected = operands("NN", device)
    out = sevens(expected)
    general_grouped_gemm(A, B, out, *leading, "NN", D_dtype=DType.kBFloat16)
    assert_exact(torch.cat(out), torch.cat(expected))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization_params": [None, object(), None]}, "`quantization_params`"),
        ({"layout": "TT"}, "`layout` is 'TT'"),
        ({"gelu": True, "grad": True}, "`gelu` together with `grad`"),
        ({"gelu": True, "accumulate": True}, "`gelu` together with `accumulate`"),
        ({"use_bias": True, "grad": True}, "needs `layout` NT"),
        ({"D_dtype": DType.kFloat8E4M3}, "`D_dtype` is DType.kFloat8E4M3"),
        ({"layout": "NN"}, r"`op\(B\)\[0\]` has 16 columns, but `op\(A\)\[0\]` has 24 rows"),
        ({"single_output": True}, "`out` has 3 tensors, but must have 1"),
        ({"use_bias": True, "bias": []}, "`bias` has 0 tensors"),
    ],
)
def test_what_cannot_be_done_is_named(device, te_launches, options, message):
    A, B, expected = operands("TN", device)
    out = sevens(expected)
    with pytest.raises(ValueError, match=message):
        general_grouped_gemm(A, B, out, **options)
    assert (torch.cat(out) == 7).all()


def test_a_quantized_output_is_refused():
    quantized = type("Float8Tensor", (torch.Tensor,), {"quantize_": None})
    A, B, expected = operands("TN", "cpu")
    with pytest.raises(ValueError, match=r"`out\[0\]` is a Float8Tensor"):
        general_grouped_gemm(A, B, [x.as_subclass(quantized) for x in sevens(expected)])


@pytest.mark.parametrize("gelu", [False, True])
def test_a_bad_last_group_is_refused_before_the_first_is_written(device, te_launches, gelu):
    A, B, expected = operands("TN", device)
    out = sevens(expected[:2]) + sevens(expected[2:], torch.float16)
    with pytest.raises(TypeError, match=r"`out\[2\]` is f16"):
        general_grouped_gemm(A, B, out, gelu=gelu)
    assert (out[0] == 7).all()


@pytest.mark.parametrize("vendor", ["CUTLASS", "CK"])
def test_a_gpu_warns_once_for_each_reason_to_fall_back(request, device, monkeypatch, vendor):
    def messages(width, dtype):
        A, B = [integers(N, width, device=device, dtype=dtype)], integers(8, width, device=device)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            general_grouped_gemm(A, [B.to(dtype)], [A[0].new_empty(8, N)])
        return [str(warning.message) for warning in caught]

    monkeypatch.setattr(_launch, "_reported_reasons", set())
    assert messages(15, torch.bfloat16) == []
    monkeypatch.setenv(f"NVTE_{vendor}_GROUPED_GEMM_WARN_FALLBACK", "1")
    assert messages(16, torch.bfloat16) == []
    for call in (15, torch.bfloat16), (16, torch.float32):
        found = messages(*call)
        assert len(found) == (request.node.callspec.params["device"] != "cpu")
        assert all("Fallback to cuBLAS grouped GEMM" in message for message in found)
        assert messages(*call) == []


@pytest.mark.parametrize(
    "variable",
    ["NVTE_USE_CUTLASS_GROUPED_GEMM", "NVTE_CK_GROUPED_GEMM_WARN_FALLBACK", "NVTE_EXT_MARGIN_SM"],
)
def test_bad_settings_are_named(monkeypatch, variable):
    A, B, expected = operands("TN", "cpu")
    monkeypatch.setenv(variable, "yes")
    with pytest.raises(ValueError, match=f"{variable} is 'yes'"):
        general_grouped_gemm(A, B, sevens(expected))


def test_a_margin_leaves_multiprocessors_free(gpu, te_launches, monkeypatch):
    A, B, expected = operands("TN", gpu)
    out = sevens(expected)
    monkeypatch.setenv("NVTE_EXT_MARGIN_SM", "8")
    general_grouped_gemm(A, B, out)
    assert_exact(torch.cat(out), torch.cat(expected))
    sms = torch.cuda.get_device_properties().multi_processor_count
    assert {call.options.max_sms for call in te_launches.gemms} == {sms - 8}
