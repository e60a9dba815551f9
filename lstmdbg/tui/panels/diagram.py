"""The cell as a circuit, with the wires of the current op lit."""

from functools import cache

from lstmdbg.tui.theme import LIT
from lstmdbg.views.charts.rows import Row, merged
from lstmdbg.views.text import FAINT

_PICTURE = """\
  c_prev ──▶(×)───────▶(+)──────────────┬─────▶ c
             ▲          ▲               ▼
             │     ┌──▶(×)            [act]
             │     │    ▲               ▼
            [f]   [i]  [g]    [o]─────▶(×)────▶ h
             ▲     ▲    ▲      ▲
  h_prev, x ─┴─────┴────┴──────┘ z = W @ [h_prev, x]"""

_BACKWARD_PICTURE = """\
 dc_prev ◀──(×)◀───────(+)◀─────────────┬────── dc_next
             │          │               ▲
             │     ┌───(×)            [act]
             ▼     ▼    ▼               ▲
            [f]   [i]  [g]    [o]◀─────(×)◀──── dh
             │     │    │      │
 dh_prev ◀───┴─────┴────┴──────┘ dz"""

# For each character of a picture, the part that it belongs to.
_PARTS = """\
 kkkkkkkkkkkkkkcccccccccccdddddddddddddddnnnnnnnnnnnnnn
             K          w               a
             K     WWWWwww            aaaaa
             K     W    V               a
            fff   iii  ggg    oooOOOOOOhhhhhhhhhhh
             F     I    G      Q
 xxxxxxxxxxxzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzz"""

_LIT_PARTS = {
    "x": "x",
    "z": "xz",
    "f_gate": "fF",
    "i_gate": "iI",
    "g_gate": "gG",
    "o_gate": "oQ",
    "z_peep": "Q",
    "c_keep": "kK",
    "c_write": "wWV",
    "c": "cdn",
    "c_act": "a",
    "h_cell": "hO",
    "h": "hO",
    "dh": "h",
    "dh_cell": "h",
    "dc": "nad",
    "dz_o": "OoQ",
    "dz_f": "KfF",
    "dz_i": "wWiI",
    "dz_g": "wVgG",
    "dc_prev": "kc",
    "dh_prev": "xz",
    "dW": "z",
}


@cache
def diagram(op: str, done: tuple[str, ...], backward: bool, activation: str) -> list[Row]:
    """The wires of the frame's earlier ops stay coloured: in the backward pass, that is the gradient's path."""
    colour = "magenta" if backward else "cyan"
    styles = {part: colour for each in done for part in _LIT_PARTS.get(each, "")}
    styles |= dict.fromkeys(_LIT_PARTS.get(op, ""), f"yellow {LIT}")
    picture = (_BACKWARD_PICTURE if backward else _PICTURE).replace("[act]", activation[:5].center(5))
    return [
        merged((glyph, styles.get(part, FAINT)) for glyph, part in zip(line, parts.ljust(len(line)), strict=False))
        for line, parts in zip(picture.splitlines(), _PARTS.splitlines(), strict=True)
    ]
