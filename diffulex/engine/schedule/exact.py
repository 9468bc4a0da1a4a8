"""Derives the exact forward that an approximate one stands for, for any strategy."""

from array import array

from diffulex.contract.layers import FreshRows
from diffulex.contract.sequence import Sequence
from diffulex.contract.strategy import Forward
from diffulex.engine.schedule.needs import reads_stale
from diffulex.engine.schedule.span import Inputs, Span, shift_of
from diffulex.samplers.sampler import Draw


class Exact:
    """It is the last forward that reused nothing, with its layout and visibility, but on the tokens as they are now."""

    def __init__(self) -> None:
        self._layout, self._end = Inputs(), 0

    def beside(self, own: Span, seq: Sequence, final: int, shift: int) -> Span | None:
        """A branch that predicts what the span does. None if the span is exact itself, or predicts nothing."""
        forward, stage = own.forward, own.forward.layers
        reuses = isinstance(stage, FreshRows) and len(stage.always) + stage.count < len(own.rows)
        if not (reuses or reads_stale(forward, own.inputs.see)):
            self._layout, self._end = own.inputs.copy(), forward.end
            return None
        if not forward.predict:
            return None
        if forward.end > self._end:  # the text has grown since
            self._layout, self._end = own.inputs.copy(), max(forward.end, *own.see)
        inputs, end = self._layout.copy(), self._end
        places = {inputs.unusual.get(row, (row,))[0]: row for row in range(end)}
        for position, row in places.items():
            if row >= final and position < len(seq.tokens):
                inputs.ids[row] = seq.tokens[position]
        if forward.position_ids is None and not inputs.unusual:  # a plan may feed other tokens than the sequence's
            for row, token in zip(own.rows, own.ids, strict=True):
                inputs.ids[row] = token
        predict = array("q", [places.get(position, position) for position in forward.listed])
        exact = Forward(final, end, inputs.see[final:end], predict)
        return Span.of(
            exact, inputs, final, Draw(predict, exact.wants), shift_of(forward, shift), seq.model.routing_block, own
        )
