"""Where each kind of move is headed."""

from typing import Any

from lstmdbg.debugger.timeline import BEGINNING, Adjustment, Position, Timeline
from lstmdbg.debugger.view import POSITION_NAMES, find_lane, index_below
from lstmdbg.errors import LstmdbgError
from lstmdbg.model.schedule import START, Schedule, Segment
from lstmdbg.wording import did_you_mean


def ops_away(timeline: Timeline, position: Position, count: int) -> Position:
    """Back for a negative count. It ends at the run's ends."""
    iteration, op = position.iteration, position.op + count
    if 0 <= op <= timeline.schedule(iteration).last:
        return Position(iteration, op)
    clips = [edit for edit in timeline.edits if isinstance(edit, Adjustment) and edit.setting.startswith("clip")]
    clip_changes = {edit.position.iteration + shift for edit in clips for shift in (0, 1)}
    while op > timeline.schedule(iteration).last:  # skip as many iterations at once as share a schedule
        size = timeline.schedule(iteration).last + 1
        skipped = min([op // size, *(change - iteration for change in clip_changes if change > iteration)])
        iteration, op = iteration + skipped, op - skipped * size
    while op < 0 and iteration > 0:
        size = timeline.schedule(iteration - 1).last + 1
        skipped = min([-(op // size), *(iteration - change for change in [0, *clip_changes] if change < iteration)])
        iteration, op = iteration - skipped, op + skipped * size
    return max(BEGINNING, min(Position(iteration, op), timeline.end))


def frame_away(timeline: Timeline, position: Position, way: int) -> Position:
    """The same op in the next or the previous frame; failing that, the last op of that frame or group of ops."""
    schedule = timeline.schedule(position.iteration)
    segment = schedule.segment_at(position.op)
    offset = (position.op - segment.start) % len(segment.ops)
    edge = 1 if position.op == START else len(segment.ops) - offset if way > 0 else -offset - 1
    neighbour = ops_away(timeline, position, edge if position.op != START else way)
    if neighbour.op == START:
        return neighbour
    beyond = timeline.schedule(neighbour.iteration).segment_at(neighbour.op)
    start = neighbour.op - (neighbour.op - beyond.start) % len(beyond.ops)
    op = segment.ops[offset]
    same = position.op != START and neighbour != position and op in beyond.ops
    return Position(neighbour.iteration, start + (beyond.ops.index(op) if same else len(beyond.ops) - 1))


def phase_away(timeline: Timeline, position: Position, way: int) -> Position:
    """The last op of the phase that the next op belongs to, or the first op of the previous op's."""
    neighbour = ops_away(timeline, position, way)
    if neighbour.op == START:
        return neighbour
    schedule = timeline.schedule(neighbour.iteration)
    segments = [each for each in schedule.segments if each.phase == schedule.segment_at(neighbour.op).phase]
    return Position(neighbour.iteration, segments[-1].stop - 1 if way > 0 else segments[0].start)


def named(timeline: Timeline, cursor: Position, given: dict[str, Any]) -> Position:
    """The position that `goto` names. Within the cursor's iteration, what is not named is as at the cursor."""
    for key in given:
        if key not in POSITION_NAMES:
            raise LstmdbgError(
                f"goto takes {', '.join(POSITION_NAMES)}, not {key!r}{did_you_mean(key, POSITION_NAMES)}"
            )
    given, batches = dict(given), timeline.engine.batches(timeline.base)
    if "epoch" in given:
        epoch = index_below("epoch", given.pop("epoch"), -(-timeline.length // batches))
        if given.setdefault("iteration", epoch * batches) not in range(epoch * batches, (epoch + 1) * batches):
            raise LstmdbgError(f"iteration {given['iteration']} is not in epoch {epoch}")
    if "iteration" in given:
        cursor = Position(index_below("iteration", given.pop("iteration"), timeline.length), 0)
    if given.get("op") == "start":
        return BEGINNING if cursor.iteration == 0 else Position(cursor.iteration, 0)
    if not given:
        return cursor
    schedule = timeline.schedule(cursor.iteration)
    here = schedule.place(cursor.op)
    lane = find_lane(schedule, here.lane, given.get("layer"), given.get("direction"))
    segment = _segment(schedule, lane, given, "backward" if here.phase == "backward" else "forward")
    if set(given) == {"phase"}:
        return Position(cursor.iteration, next(each.start for each in schedule.segments if each.phase == segment.phase))
    if "t" in given:
        step = schedule.step_of(lane, index_below("t", given["t"], schedule.steps))
    else:
        step = here.step if lane == here.lane else segment.steps[0]
    return Position(cursor.iteration, segment.index_of(given.get("op", segment.ops[-1]), step))


def _segment(schedule: Schedule, lane: int, given: dict[str, Any], phase: str) -> Segment:
    if "op" in given:
        ops = list(dict.fromkeys(op for each in schedule.segments for op in each.ops))
        segment = schedule.segment_of(str(given["op"]), lane)
        if segment is None:
            hint = did_you_mean(str(given["op"]), ops) or f"; the ops are: {', '.join(ops)}"
            raise LstmdbgError(f"there is no op {given['op']!r} here{hint}")
        if given.get("phase", segment.phase) != segment.phase:
            raise LstmdbgError(f"{given['op']} is an op of the {segment.phase} phase")
        return segment
    phase = given.get("phase", phase)
    in_phase = [each for each in schedule.segments if each.phase == phase]
    if not in_phase:
        phases = ", ".join(dict.fromkeys(each.phase for each in schedule.segments))
        raise LstmdbgError(f"there is no phase {phase!r} in this run; it has: {phases}")
    return next((each for each in in_phase if each.per_frame and each.lane == lane), in_phase[0])


def spelled(timeline: Timeline, position: Position) -> str:
    """The arguments with which `goto` reaches a position from anywhere."""
    if position == BEGINNING:
        return "start"
    schedule = timeline.schedule(position.iteration)
    place, per_frame = schedule.place(position.op), schedule.segment_at(position.op).per_frame
    parts = [f"iteration={position.iteration}"]
    if per_frame or place.op == "dW":
        parts += [f"layer={place.layer}"] * schedule.is_stacked
        parts += [f"direction={place.direction}"] * schedule.is_two_way
    return " ".join([*parts, *[f"t={place.t}"] * per_frame, f"op={place.op}"])
