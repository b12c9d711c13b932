"""What a row reports, and how it is written down."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    note: str = ""  # the workload, the number of runs, and what else a reader must know
    least: float | None = None  # the target, if there is one
    most: float | None = None

    @property
    def met(self) -> bool | None:
        if self.least is not None:
            return self.value >= self.least
        return None if self.most is None else self.value <= self.most

    @property
    def amount(self) -> str:
        return amount(self.value, self.unit)

    @property
    def target(self) -> str:
        if self.least is not None:
            return f"≥ {amount(self.least, self.unit)}"
        return "" if self.most is None else f"≤ {amount(self.most, self.unit)}"


def amount(value: float, unit: str) -> str:
    digits = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{digits}{'' if unit in ('', '%', '×') else ' '}{unit}"


HEADING = "| Row | Figure | Measured | Target | | Notes |\n" + "|---" * 6 + "|"


def table_line(row: str, figure: Figure) -> str:
    verdict = {True: "met", False: "**short**", None: ""}[figure.met]
    cells = row, figure.name, figure.amount, figure.target, verdict, figure.note
    return f"| {' | '.join(cells)} |"
