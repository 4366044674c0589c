import pytest
import torch
from emulated_rocm import addresses_of
from reference import assert_exact, integers

from groupmm.compat import punica

LAYERS, LAYER, OWNERS = 3, 2, [0, 2, 2, 2, 3]


def stacks(device, k, n, is_transposed):
    """Four adapters as they are stored, and each row's [k, n] matrix."""
    shape = (n, k) if is_transposed else (k, n)
    stored = integers(4, LAYERS, *shape, device=device, dtype=torch.float16)
    used = stored[OWNERS, LAYER].double()
    return stored, used.mT if is_transposed else used


def rows(device, *widths):
    return [integers(5, width, device=device, dtype=torch.float16) for width in widths]


def starts(device):
    return torch.tensor([0, 1, 1, 4, 5], dtype=torch.int32, device=device)


def through(x, *matrices):
    for matrix in matrices:
        x = (x.double().unsqueeze(1) @ matrix).squeeze(1)
    return x


@pytest.mark.parametrize(("k", "n"), [(128, 32), (64, 12), (4, 72)])
@pytest.mark.parametrize("name", ["sgmv", "sgmv_cutlass"])
def test_sgmv(device, name, k, n):
    (x, y), (stored, used) = rows(device, k, n), stacks(device, k, n, name == "sgmv")
    expected, adapters = y + through(x, used), list(stored)
    assert getattr(punica.ops, name)(y, x, addresses_of(adapters), starts(device), LAYER) is None
    assert_exact(y, expected)


@pytest.mark.parametrize("rank", [1, 16])
@pytest.mark.parametrize(
    ("name", "turns_a", "turns_b"),
    [
        ("add_lora_sgmv_cutlass", False, False),
        ("add_lora_sgmv_custom_cutlass", True, False),
        ("add_lora_sgmv", True, True),
    ],
)
def test_add_lora_sgmv(device, name, turns_a, turns_b, rank):
    x, y = rows(device, 64, 40)
    (a, used_a), (b, used_b) = stacks(device, 64, rank, turns_a), stacks(device, rank, 40, turns_b)
    expected, adapters = y + through(x, used_a, used_b), [list(a), list(b)]
    getattr(punica, name)(y, x, *map(addresses_of, adapters), starts(device), LAYER, rank)
    assert_exact(y, expected)


def test_bgmv(device):
    (x, y, h), indices = rows(device, 64, 40, 12), torch.tensor([*OWNERS[:4], -1], device=device)
    (a, used_a), (b, used_b) = stacks(device, 64, 12, True), stacks(device, 12, 40, True)
    scales = 0.5 * (indices >= 0).unsqueeze(1)
    expected = h + scales * through(x, used_a), y + scales * through(x, used_a, used_b)
    punica.bgmv(h, x, a, indices, LAYER, 0.5)
    punica.add_lora_bgmv(y, x, a, b, indices, LAYER, 0.5)
    assert_exact(h, expected[0])
    assert_exact(y, expected[1])


def test_autocast_changes_nothing():
    x, y, w = torch.full((1, 1), 1 + 2**-10), torch.zeros(1, 1), torch.ones(1, 1, 1, 1)
    with torch.autocast("cpu", torch.bfloat16):
        punica.add_lora_bgmv(y, x, w, w, torch.tensor([0]), 0, 1.0)
    assert_exact(y, x)


def test_errors_use_its_names():
    (x, y), (w, _) = rows("cpu", 8, 4), stacks("cpu", 8, 4, True)
    with pytest.raises(ValueError, match="`layer_idx` is 3, but `w_T_all` has 3 layers"):
        punica.bgmv(y, x, w, torch.tensor(OWNERS), 3, 1.0)
    with pytest.raises(ValueError, match=r"`indicies\[0\]` is 4, but `w_T_all` has 4 adapters"):
        punica.bgmv(y, x, w, torch.full((5,), 4), 0, 1.0)
    with pytest.raises(ValueError, match="`layer_idx` is -1"):
        punica.sgmv(y, x, addresses_of(list(w)), starts("cpu"), -1)


def test_rows_before_the_first_segment_are_left_alone(device):
    (x, y), (stored, used) = rows(device, 8, 8), stacks(device, 8, 8, False)
    adapters, s = list(stored), starts(device).clamp(min=2)
    is_in_a_segment = torch.arange(5, device=device).unsqueeze(1) >= 2
    expected = y + is_in_a_segment * (through(x, used) + through(x, used, used))
    punica.sgmv_cutlass(y, x, addresses_of(adapters), s, LAYER)
    punica.add_lora_sgmv_cutlass(y, x, *[addresses_of(adapters)] * 2, s, LAYER, 8)
    assert_exact(y, expected)
