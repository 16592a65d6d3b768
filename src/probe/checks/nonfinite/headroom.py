"""Warns while a float16 activation is still finite, but climbing toward the end of its range."""

from probe.analysis.alignment.step_alignment import Round
from probe.analysis.finding import Finding, Suspect
from probe.analysis.ingest.rank_updates import LARGE_FLOAT16, large_float16_mask
from probe.checks.nonfinite.explanation import FLOAT16_MAX
from probe.utils import formatting

WARN_FROM = FLOAT16_MAX / 2
# Masks are filled with values near the lowest float16, on purpose.
MASK_FROM = -0.9 * FLOAT16_MAX


class Headroom:
    def __init__(self) -> None:
        self.suspects: list[Suspect] = []
        self._first: dict[tuple[str, str | None], tuple[int, float]] = {}
        self._first_step: int | None = None

    def check(self, steps: Round) -> None:
        for number, step in steps.items():
            if self.suspects or not step.digest.has_float16:
                continue
            self._first_step = step.number if self._first_step is None else self._first_step
            for record in step.where(large_float16_mask(step.records)) if step.digest.has_large_float16 else ():
                if record.kind == "collective":
                    continue
                low = record.min or 0
                size = max(record.max or 0, -low if low > MASK_FROM else 0)
                is_new = step.number > self._first_step
                start = self._first.setdefault(
                    (record.name, record.module), (step.number, LARGE_FLOAT16 if is_new else size)
                )
                if size >= max(WARN_FROM, 2 * start[1]) and not record.num_bad and not self.suspects:
                    call = step.call(record.call)
                    source = step.rank.sources.get(call["stack"]) if call else None
                    where = formatting.place(record.name, record.module, formatting.line(source))
                    when = "before" if start[1] == LARGE_FLOAT16 else "at"
                    message = formatting.lines(
                        f"float16 is running out at step {step.number}, on rank {number} in {where}",
                        f"its output reaches {size:,.0f} of at most {FLOAT16_MAX:,.0f}; "
                        f"it was at most {start[1]:,.0f} {when} step {start[0]}",
                        "try: compute this part in bfloat16 or float32, or find what makes it grow",
                    )
                    finding = Finding(
                        "headroom", "warning", step.number, [number], where, source, message, {"largest": size}
                    )
                    self.suspects.append(Suspect(finding))
