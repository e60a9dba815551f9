"""The keys that pick the sample, layer and direction."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from lstmdbg.tui.panels.panel import Panel


class Picker(Panel, can_focus=True):
    hints = "s sample · l layer · d direction"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("s", "sample(1)"),
        Binding("S", "sample(-1)"),
        Binding("l", "lane(1, 0)"),
        Binding("L", "lane(-1, 0)"),
        Binding("d", "lane(0, 1)"),
    ]

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return not self.scene.busy

    def action_sample(self, by: int) -> None:
        self.scene.sample = (self.scene.sample + by) % self.scene.batch
        self.act(("redraw",))

    def action_lane(self, layers: int, directions: int) -> None:
        lanes, place = self.scene.view.schedule.lanes, self.scene.picked.place
        layer = (place.layer + layers) % (lanes[-1][0] + 1)
        within = self.scene.view.schedule.lanes_of(layer)
        self.scene.lane = within[((place.direction == "reverse") + directions) % len(within)]
        self.act(("redraw",))
