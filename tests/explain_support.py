import numpy as np

from lstmdbg.model.tensors import TENSORS, tensors_of
from tests.setups import cells_of, rough_debugger


def edited_debugger(seed, gradients=True, **fixed):
    """Any model at the end of its second iteration, with a few pins and edits in it."""
    dbg, random = rough_debugger(seed, **fixed), np.random.default_rng(seed)
    engine = dbg.shell.session.engine
    for verb in ["pin"] * (seed % 2) + ["set"] * (seed % 7):
        lane, cell = cells_of(dbg)[random.integers(len(engine.network.cells))]
        names = [name for name in tensors_of(engine, lane) if TENSORS[name].editable and name not in ("loss", "y_true")]
        name = random.choice([name for name in names if gradients or not name.startswith("d")])
        dbg.run("goto iteration=1 op=" + ("x" if verb == "pin" else "update"))
        if verb == "set":
            dbg.run("reverse-step")
        dbg.run(f"{verb} at({name}, {cell}, t={random.integers(engine.dataset.steps)})[0] = 0.3")
    dbg.run("goto iteration=1 op=update")
    return dbg
