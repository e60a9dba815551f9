import pytest
import torch
from torch import nn

from lstmdbg import Debugger


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("lost", [None, "bias_hh"])
def test_pytorchs_output_matches_until_a_port_loses_a_bias(dtype, lost):
    torch.manual_seed(0)
    lstm = nn.LSTM(3, 16, num_layers=2, bidirectional=True, batch_first=True, dtype=dtype)
    x = torch.randn(4, 50, 3, dtype=dtype)
    dbg = Debugger(weights=lstm.state_dict(), data=x)
    for name, parameter in lstm.named_parameters():
        if lost and name.startswith(lost):
            nn.init.zeros_(parameter)
    result = dbg.compare({"h": lstm(x)[0]})
    assert (result.match, result.cause) == ((False, "bias-dropped") if lost else (True, None))
