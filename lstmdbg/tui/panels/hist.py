"""The picked tensor as a histogram."""

from lstmdbg.tui.panels.tensor_view import Picker, TensorView
from lstmdbg.tui.sheet import Sheet
from lstmdbg.views.charts.bars import histogram
from lstmdbg.views.charts.rows import Row
from lstmdbg.views.charts.scales import kind_of


class Hist(TensorView):
    hints = "[ ] tensor · " + Picker.hints

    def draw_sheet(self, sheet: Sheet, width: int, height: int) -> list[Row]:
        values = sheet.block(range(sheet.shape[0]), sheet.computed).values
        return [
            self.heading(width),
            *histogram(
                "all steps so far" if sheet.over_time else "whole", values, kind_of(sheet.name), width - 1, height - 1
            ),
        ]
