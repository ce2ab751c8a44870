"""The demo's receipts beside the bank's own rows."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.constrain import Constrain
from rich.padding import Padding

from rescind_controlplane.cli.render.output import facts, table, text
from rescind_controlplane.devtools.demo.processes import Payment
from rescind_controlplane.devtools.demo.report import Ending, Result

_WIDTH = 100


def render(results: Sequence[Result]) -> RenderableType:
    parts: list[RenderableType] = []
    for number, result in enumerate(results, 1):
        ours, receipt = result.rescind, result.rescind.receipt
        assert receipt is not None
        rows = [
            ("receipt", text(receipt.outcome, "bold")),
            ("", receipt.summary),
            *(("", f"{op.key}: {op.state} ({op.evidence})") for op in receipt.operations),
            ("worker", ours.worker),
            ("bank", _rows(ours.payments)),
            ("plain flag", f'says "cancelled"; bank: {_rows(result.flag.payments)}'),
            *(("MISMATCH", text(mismatch, "bold red")) for mismatch in ours.mismatches),
        ]
        parts += [
            "",
            text(f"{number}. {result.title}", "bold"),
            Padding.indent(Group(text(result.plot, "dim"), facts(rows)), 3),
        ]

    def cells(ending: Ending) -> list[object]:
        return [ending.believed, text(ending.paid, "green" if ending.paid == ending.believed else "bold red")]

    headings = ["", "Rescind\nsaid paid", "\nbank took", "plain flag\nsaid paid", "\nbank took"]
    true = sum(not result.rescind.mismatches for result in results)
    flag_true = sum(result.flag.paid == result.flag.believed for result in results)
    totals = ([result.title, *cells(result.rescind), *cells(result.flag)] for result in results)
    verdict = f"True to the bank: Rescind in {true} of {len(results)} stories, the plain flag in {flag_true}."
    return Constrain(Group(*parts, "", table(headings, totals), "", text(verdict, "bold")), _WIDTH)


def _rows(payments: Sequence[Payment]) -> str:
    return ", ".join(f"payment {payment.id} of {payment.cents}" for payment in payments) or "no payments"
