import pytest
import torch

from llama_small.generation.matmuls import product_of_many_rows, product_with


@pytest.mark.parametrize(
    ("dtype", "may_round", "tolerance"),
    [(torch.float32, False, 1e-6), (torch.float32, True, 5e-4), (torch.bfloat16, True, 1e-2)],
)
@pytest.mark.parametrize("rows", [(1,), (5,), (1, 1), (37, 1), (3, 130)])
@pytest.mark.parametrize("shape", [(7, 6), (203, 520)])
@pytest.mark.parametrize("scale", [0.01, 1e5], ids=["usual", "past fp16's range"])
def test_every_route_gives_the_product(dtype, may_round, tolerance, rows, shape, scale):
    torch.manual_seed(0)
    weight, x = torch.randn(shape) * scale, torch.randn(*rows, 2 * shape[1])[..., ::2]
    expected = x.double() @ weight.double().T
    for product in product_with(weight.to(dtype), may_round), product_of_many_rows(weight.to(dtype)):
        ours = product(x)
        assert ours.shape == expected.shape
        assert (ours - expected).norm() < tolerance * expected.norm()
