import torch
import torch.nn.functional as F

from dop_rt.models.layers import apply_power_gelu


def test_power_gelu_approximates_gelu():
    values = torch.cat([torch.linspace(-12, 12, 4801), torch.tensor([-1e6, 1e6])])
    torch.testing.assert_close(apply_power_gelu(values), F.gelu(values), atol=3e-4, rtol=0)
