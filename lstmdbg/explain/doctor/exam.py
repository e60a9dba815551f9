"""All that the rules may ask about one set-up. Each part is measured once, when first wanted."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from lstmdbg.debugger.control import Control
from lstmdbg.explain.doctor.run import Run
from lstmdbg.explain.doctor.score import Score, score
from lstmdbg.explain.doctor.setup import Setup
from lstmdbg.explain.doctor.survey import Survey
from lstmdbg.explain.replica import last_loss_only
from lstmdbg.model.arrays import Array, widened
from lstmdbg.model.tape import CellTape

SATURATED = 3  # |z| past which a sigmoid is within 0.05 of an end
_ITERATIONS_TO_JUDGE, _STILL_LEARNING = 200, 0.95


class Exam:
    def __init__(self, setup: Setup, bound: int, control: Control, activity: str) -> None:
        self.setup, self.bound, self.control = setup, bound, control
        self.network, self.dataset, self.dtype = setup.problem.network, setup.problem.dataset, setup.problem.dtype
        self.run = Run(setup, bound, control, activity)
        self.training, self.trains = self.run.training, self.run.engine.trains

    @cached_property
    def survey(self) -> Survey:
        return Survey(self.dataset, self.network.readout == "all", self.control)

    @cached_property
    def score(self) -> Score:
        """Of the weights that the run ends with."""
        return score(self.run, self.run.final_weights, self.control)

    def score_before(self, iteration: int) -> Score:
        return score(self.run, self.run.at(iteration).parameters.flat, self.control)

    @cached_property
    def is_settled(self) -> bool:
        """Whether the rest of the run is unlikely to change the score: there is none, or the loss has levelled off."""
        run = self.run
        if run.is_whole or run.halt:
            return True
        if run.count < min(_ITERATIONS_TO_JUDGE, run.timeline.length / 2):
            return False
        return self.score.loss > _STILL_LEARNING * self.score_before(run.count // 2).loss

    @cached_property
    def saturation(self) -> Array:
        """For each cell, the share of gates that the weights saturate at the start. A large bias is a choice."""
        shares = []
        for lane, tape in enumerate(self.run.at(0).tape.cells):
            bias = widened(self.run.first_weights["W", lane][:, tape.cell.W.shape[1] :]).sum(axis=1, keepdims=True)
            shares.append(mean_at_real_steps(tape, np.abs(tape.z - bias) > SATURATED))
        return np.nan_to_num(shares)

    @cached_property
    def signal(self) -> Array:
        """(time, batch): |dc| in the first layer at the start, from the loss at each sample's last step alone."""
        timeline, probe = self.run.timeline, self.run.at(0)
        if probe.head.all_steps:
            changes = [*timeline.overrides(0), last_loss_only(probe.schedule)]
            probe = self.run.spare_engine.begin(0, probe.state, probe.training, changes)
            probe.finish()
        tapes = probe.tape.layers[0]
        return np.sum([each.in_time(np.linalg.norm(each.dc.astype(float), axis=1) * each.mask) for each in tapes], 0)

    @property
    def is_ill(self) -> bool:
        return bool(self.run.halt) or self.score.fails

    @property
    def is_table(self) -> bool:
        return bool(self.dataset.target_names)

    def cell_name(self, lane: int) -> str:
        """Words to follow a noun; empty where there is one cell."""
        lanes = self.run.timeline.schedule(0).lanes
        return " in layer {} {}".format(*lanes[lane]) if len(lanes) > 1 else ""

    def goto_sample(self, sample: int, op: str, t: int) -> str:
        """To where the first epoch reads it; to the start if the run ends before that."""
        timeline = self.run.timeline
        training = timeline.training(0)
        order = self.run.engine.rows(0, replace(training, batch=self.dataset.samples))
        number = (sample if isinstance(order, slice) else int(np.argmax(order == sample))) // training.batch
        if number >= timeline.length:
            return "goto start"
        return self.run.goto(number, op, 0, timeline.schedule(number).step_of(0, t))


def mean_at_real_steps(tape: CellTape, values: Array) -> float:
    """Of an array that is shaped like the tape's."""
    return mean(values.mean(axis=1, dtype=float)[tape.mask])


def mean(values: Array) -> float:
    """NaN, and no warning, for none."""
    return float(values.mean()) if values.size else np.nan
