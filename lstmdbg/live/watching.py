"""Follows each nn.LSTM of a model through the user's own loop, and decides which call to capture."""

import os
import random
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from lstmdbg.errors import LstmdbgError
from lstmdbg.formats.weights.choosing import choose
from lstmdbg.live.calls import Call, SequenceLayout, arguments, computing_dtype, copies, finite, has_values
from lstmdbg.live.captures import INPUT_GRADIENT, LOSS, Capture, capture
from lstmdbg.live.modules import after_every_call, dropout_of, find_lstms, weights_of
from lstmdbg.live.replaying import Replay, needs_gradients, testable
from lstmdbg.live.taps import Tap, at_end_of_backward, graph_is_retained, in_backward
from lstmdbg.settings import SIZE, Setting
from lstmdbg.views.consoles import show_notices
from lstmdbg.views.text import WARN, line

_uncompiled: Any = torch.compiler.disable


class Captured(LstmdbgError):
    """Ends the loop of a `watch(stop=True)`."""


class watch:
    """Around a training loop: captures the LSTM's call in which a NaN or an infinity first shows, or `when` holds.

    `when` is tested every `every` steps. `module` picks among the LSTMs. `nan="forward"` lets gradients overflow, as a
    GradScaler needs. A capture is saved in `folder` and, if `interactive` (by default, on a terminal), opened. The loop
    then goes on, unless `stop` asks for `Captured` to be raised.
    """

    def __init__(
        self,
        model: nn.Module,
        when: str | None = None,
        every: int = 1,
        *,
        module: str | None = None,
        nan: bool | Literal["forward"] = True,
        folder: str | os.PathLike[str] = "lstmdbg-captures",
        interactive: bool | None = None,
        stop: bool = False,
    ) -> None:
        lstms, self._others = find_lstms(model, nn.LSTM)
        self._lstms: dict[str, nn.LSTM] = {name: lstms[name] for name in (choose(module, lstms) if module else lstms)}
        if nan not in (True, False, "forward"):
            raise LstmdbgError(f'nan is True, False or "forward", not {nan!r}')
        if not isinstance(when, str | None):
            raise LstmdbgError(f'when is a condition as text, such as "f_gate.mean() < 0.1", not {type(when).__name__}')
        self._when = "" if when is None or when.strip() in ("nan", "inf") else " ".join(when.split())
        self._every = Setting("every", "", SIZE, "").convert(every)
        if not self._when and (self._every > 1 or not nan):
            raise LstmdbgError(f"{'every' if nan else 'nan=False'} needs a condition, given as when")
        self._tested = testable(self._when, self._lstms) if self._when else set()
        self._model, self._nan, self._folder, self._stop = model, nan, Path(folder).expanduser().absolute(), stop
        self._interactive = _on_terminal() if interactive is None else interactive
        self._names: dict[nn.Module, str] = {lstm: name for name, lstm in self._lstms.items()}

        self.captures: list[Capture] = []
        self.step = 0  # backward passes so far
        self._calls: Counter[str] = Counter()
        self._calls_without_graph: Counter[str] = Counter()
        self._said: set[str] = set()
        self._hooks = ExitStack()
        self._taps: weakref.WeakSet[Tap] = weakref.WeakSet()
        self._weights: dict[str, dict[str, Tensor]] = {}
        self._latest: Call | None = None
        self._random_state: Tensor | None = None  # before the latest call with dropout
        self._waiting: dict[Call, weakref.ref[Tap]] = {}  # to be looked at, once their gradient has come
        self._reached: list[Tap] = []  # by this backward pass
        self._unopened: list[Capture] = []

    def __enter__(self) -> Self:
        if self._others:
            self._say(f"not watched: {', '.join(self._others)}")
        _keep_freed_pages()
        on_call = _uncompiled(self._on_call)

        def hook(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            if isinstance(module, nn.LSTM):
                on_call(module, args, kwargs, output)

        def before(module: nn.Module, args: Any) -> None:
            if dropout_of(module):
                keep_random_state()

        keep_random_state = _uncompiled(self._keep_random_state)
        self._hooks.enter_context(nn.modules.module.register_module_forward_pre_hook(before))
        self._hooks.enter_context(after_every_call(hook))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stop &= kind is None  # the user's own exception is not replaced
        try:
            self._after_backward()  # one that raised, as anomaly detection does, never got to its end
            self._look_at(list(self._waiting))
            self._open()
        finally:
            self._let_go()
        if kind is None and not self._calls:
            self._say(f"nothing was watched: the block never called {' or '.join(self._lstms)}")

    def check(self, loss: Tensor | float) -> None:
        """Capture the latest call if this is not finite. A loss can be NaN while its gradient is finite."""
        if self._latest and not finite(torch.as_tensor(loss)):
            self._latest.not_finite = self._latest.not_finite or LOSS
            self._look_at([self._latest])

    def _keep_random_state(self) -> None:
        self._random_state = torch.get_rng_state()

    def _on_call(self, lstm: nn.LSTM, args: Any, kwargs: Any, result: Any) -> None:
        if (name := self._names.get(lstm)) is None or not has_values(result[1][0]):
            return
        if not in_backward():  # where checkpointing repeats a call
            self._open()
            overdue = any(call.name == name for call in self._spoiled())
            self._look_at([call for call, tap in self._waiting.items() if overdue or tap() is None])
        if not (self._nan or self._tested):
            return
        x, packing, initial = arguments(*args, **kwargs)
        outputs = [arguments(result[0])[0], *result[1]]
        self._latest = call = Call(
            name,
            self._calls[name],
            self.step,
            SequenceLayout(lstm.batch_first, packing),
            self._weights_now(name),
            x.detach().clone(),
            copies(initial),
            copies(outputs[1:]),
            computing_dtype(outputs[0]),
            dropout_of(lstm),
            self._random_state if dropout_of(lstm) and x.is_cpu else None,
        )
        has_graph = outputs[0].requires_grad
        turn = self.step if has_graph else self._calls_without_graph[name]
        call.due = name in self._tested and turn % self._every == 0
        self._calls[name] += 1
        self._calls_without_graph[name] += not has_graph
        if self._nan and not finite(x, *initial, *call.weights.values(), *outputs):
            call.not_finite = "the forward pass"
        if has_graph:
            self._taps.add(tap := Tap(call, x, outputs, self._on_gradient))
            if call.due or call.not_finite:
                self._waiting[call] = weakref.ref(tap)
        else:
            self._look_at([call])

    def _weights_now(self, name: str) -> dict[str, Tensor]:
        """Calls share a copy until the weights change. Their version counters would miss a change through `.data`."""
        now, kept = weights_of(self._lstms[name]), self._weights.get(name)
        if kept is None or not all(
            (each.device, each.dtype) == (kept[key].device, kept[key].dtype) and each.equal(kept[key])
            for key, each in now.items()
        ):
            self._weights[name] = dict(zip(now, copies(now.values()), strict=True))
        return self._weights[name]

    def _on_gradient(self, tap: Tap) -> None:
        self._reached.append(tap)
        at_end_of_backward(self._after_backward)

    def _after_backward(self) -> None:
        reached, self._reached = self._reached, []
        if not reached:
            return
        self.step += 1
        calls = [tap.call for tap in reached]
        if not (in_backward() and graph_is_retained()):  # a loss that is kept for a plot keeps the graph's nodes
            for tap in reached:
                tap.remove()
        spoiled = self._spoiled()
        if self._nan is True and not spoiled:
            self._screen_gradients(calls)
        self._look_at([*spoiled, *calls])

    def _spoiled(self) -> list[Call]:
        return [call for call in self._waiting if call.not_finite]

    def _screen_gradients(self, calls: Sequence[Call]) -> None:
        names = {call.name for call in calls}
        sound = {name: finite(*(each.grad for each in self._lstms[name].parameters())) for name in names}
        for call in calls:
            if not finite(*(gradient.on_base for gradient in call.gradients.values())):
                call.not_finite = "the gradient from above"
            elif not sound[call.name]:
                call.not_finite = "the gradient on the weights"
            elif not call.dx_is_finite:
                call.not_finite = INPUT_GRADIENT

    def _look_at(self, calls: Sequence[Call]) -> None:
        """They come in the order in which a NaN would have gone through them."""
        if any(call.not_finite for call in calls):
            calls = [*self._spoiled(), *calls]
        for call in calls:
            self._waiting.pop(call, None)
        if not any(call.due or call.not_finite for call in calls):
            return
        with _same_random_numbers():
            replay = self._first_birth(calls) or self._first_hit(calls)
            if replay is None:
                return
            self.captures.append(caught := capture(replay, self._model, self._folder))
            self._say(caught.report)
            self._unopened += [caught] * self._interactive
            self._open()
        if self._stop:
            raise Captured(caught.report)

    def _first_birth(self, calls: Sequence[Call]) -> Replay | None:
        """The weights' gradient is shared by all their calls, so each is tried."""
        first = None
        for call in dict.fromkeys(call for call in calls if call.not_finite):
            self._nan, self._tested = False, set()  # all that follows is its consequence
            self._waiting.clear()
            self._latest = None
            replay = self._replay(call)
            if replay and replay.stop.birth:
                return replay
            first = first or replay
            if call.not_finite == "the forward pass":
                break
        return first

    def _first_hit(self, calls: Sequence[Call]) -> Replay | None:
        for call in sorted(calls, key=lambda call: call.number):
            can_tell = call.due and self._tested and (call.gradients or not needs_gradients(self._when))
            if can_tell and (replay := self._replay(call, self._when)):
                if replay.stop.error:
                    self._say(f"when could not be tested on {call.name}: {replay.stop.error}")
                elif replay.stop.breakpoints:
                    self._tested = set()
                    return replay
                elif call.lacks_dropout:
                    self._say(f"when is tested on {call.name} without its dropout, as a GPU does not tell its masks")
        return None

    def _replay(self, call: Call, when: str | None = None) -> Replay | None:
        try:
            return Replay.of(call, when)
        except LstmdbgError as error:  # no reason to end the user's training
            found = f" with a NaN or an infinity in {call.not_finite}" * bool(call.not_finite)
            self._say(f"a call of {call.name}{found} cannot be replayed: {error}")
            return None

    def _open(self) -> None:
        """A GPU's backward pass runs in a thread of its own, and only the main thread can have the terminal."""
        while self._unopened and threading.current_thread() is threading.main_thread():
            with _same_random_numbers():
                self._unopened.pop(0).open()

    def _say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            show_notices([line(("lstmdbg: ", WARN), text)])

    def _let_go(self) -> None:
        self._hooks.close()
        for tap in list(self._taps):
            tap.remove()
        self._weights, self._waiting, self._reached, self._latest = {}, {}, [], None


def _keep_freed_pages() -> None:
    """glibc hands memory back once twice the largest block it has freed lies unused, counting blocks up to 32 MiB.

    The copies can tip a step over that line, and it then takes half as long again in page faults. This block is never
    touched, and moves the line.
    """
    torch.empty(30 * 2**20, dtype=torch.uint8, device="cpu")


def _on_terminal() -> bool:
    """Of several processes that train together, none may take the terminal and leave the others waiting."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return all(stream and stream.isatty() for stream in (sys.stdin, sys.stdout)) and not distributed


@contextmanager
def _same_random_numbers() -> Iterator[None]:
    """The terminal libraries draw from Python's generator, which may also shuffle the user's data."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)
