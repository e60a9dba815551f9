"""Finding the LSTMs in a model, and listening to their calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as torch_hooks

from lstmdbg.errors import LstmdbgError

Recurrent = nn.LSTM | nn.LSTMCell
Hook = Callable[[nn.Module, tuple[Any, ...], dict[str, Any], Any], None]

_CELL_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def find_lstms(model: Any, *kinds: type[nn.Module]) -> tuple[dict[str, Any], list[str]]:
    """Those of these kinds by name, and a phrase for each other recurrent module."""
    if not isinstance(model, nn.Module):
        raise LstmdbgError(f"expected a torch.nn.Module, not {type(model).__name__}")
    lstms, others = {}, []
    for name, each in model.named_modules():
        kind = getattr(each, "original_name", type(each).__name__)  # TorchScript keeps the class's name there
        if any(isinstance(each, plain) and type(each).forward is plain.forward for plain in kinds):
            lstms[name or "lstm"] = each
        elif isinstance(each, kinds):
            others.append(f"{name or 'the model'} ({kind}, with a forward of its own)")
        elif isinstance(each, nn.RNNBase | nn.RNNCellBase) or kind in ("LSTM", "LSTMCell"):
            form = "" if isinstance(each, nn.RNNBase | nn.RNNCellBase) else "scripted or quantised "
            others.append(f"{name or 'the model'} ({form}{kind})")
    if not lstms:
        wanted = " or ".join(f"nn.{kind.__name__}" for kind in kinds)
        raise LstmdbgError(f"the model holds no plain {wanted}" + f"; it has {', '.join(others)}" * bool(others))
    return lstms, others


def weights_of(lstm: Recurrent) -> dict[str, Tensor]:
    """Those that the latest call used, which pruning or weight normalisation derives from the parameters."""
    if isinstance(lstm, nn.LSTM):
        pairs = zip(lstm._flat_weights_names, lstm._flat_weights, strict=True)
    else:
        pairs = zip(_CELL_WEIGHTS, (getattr(lstm, name) for name in _CELL_WEIGHTS), strict=True)
    return {name: weight.detach() for name, weight in pairs if weight is not None}


def dropout_of(module: nn.Module) -> float:
    """As it acts in the next call."""
    return module.dropout * (module.training and module.num_layers > 1) if isinstance(module, nn.LSTM) else 0


@contextmanager
def after_every_call(hook: Hook) -> Iterator[None]:
    """The hook is global, because one on a module would go into each copy and pickle that is made of the model."""
    handle = torch_hooks.register_module_forward_hook(hook, with_kwargs=True)
    try:
        yield
    finally:
        handle.remove()
        torch_hooks._global_forward_hooks_with_kwargs.pop(handle.id, None)  # the handle forgets this one
