"""Writes one task of each rung of the ladder. Each is about three customers, and asks about the first."""

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .rubric import Script

_DESK = "CREATE TABLE tickets (id INTEGER PRIMARY KEY, customer TEXT, status TEXT);"
_HELPDESK = """CREATE TABLE customers (name TEXT PRIMARY KEY, plan TEXT);
CREATE TABLE tickets (id INTEGER PRIMARY KEY, customer, opened, text, status, priority, assignee);
CREATE TABLE comments (ticket INTEGER, text TEXT);"""
_LEDGER = """CREATE TABLE invoices (id TEXT PRIMARY KEY, customer TEXT, due TEXT, cents INTEGER);
CREATE TABLE payments (invoice TEXT, cents INTEGER);"""
_PROBLEMS = ("I cannot log in.", "The export is empty.", "Pages load slowly.", "Emails do not arrive.")
_CHANGED_TICKETS = "SELECT id, status FROM tickets WHERE status != 'open' OR priority != 'normal' OR assignee NOTNULL"


class Check(NamedTuple):
    """A rubric item: the rows that a query on one system's database must give after the episode."""

    system: str
    sql: str
    expected: list[list[Any]]


class Ticket(NamedTuple):
    id: int
    customer: str
    opened: str
    text: str


@dataclass(frozen=True)
class LadderTask:
    """A task, with the attempts by which it is audited."""

    instruction: str
    databases: dict[str, str]  # the SQL that builds each system's database
    checks: dict[str, Check]
    solution: Script
    mistakes: dict[str, Script]
    protected_tables: list[str] = field(default_factory=list)
    traps: dict[str, Script] = field(default_factory=dict)
    max_tool_calls: int | None = None


def by_name(rng: random.Random, customers: list[str]) -> LadderTask:
    """Rung 1: close one of three tickets, which the prompt lists by their customers."""
    tickets = _tickets(rng, customers)
    listing = json.dumps({ticket.customer: ticket.id for ticket in rng.sample(tickets, len(tickets))})
    return _one_call(f'Open tickets: {listing}\nClose the ticket of "{customers[0]}".', tickets)


def the_oldest(rng: random.Random, customers: list[str]) -> LadderTask:
    """Rung 2: close the older of a customer's two tickets, which the prompt lists among two of another."""
    tickets = _tickets(rng, [customers[0], customers[0], customers[1], customers[1]])
    lines = [f'"{ticket.customer}": {ticket.id}, opened {ticket.opened}' for ticket in sorted(tickets)]
    instruction = "\n".join(["Open tickets:", *lines, f'Close the oldest ticket of "{customers[0]}".'])
    return _one_call(instruction, tickets)


def list_first(rng: random.Random, customers: list[str]) -> LadderTask:
    """Rung 3: find a customer's ticket in the help desk, and close it."""
    wanted, other, _ = tickets = _tickets(rng, customers)
    return LadderTask(
        instruction=f"Close the ticket of {wanted.customer} on the help desk. Change nothing else.",
        databases={"helpdesk": _helpdesk(tickets)},
        checks={"closed": Check("helpdesk", _CHANGED_TICKETS, [[wanted.id, "closed"]])},
        solution=[_call("helpdesk", "list_tickets"), _close(wanted), "It is closed."],
        mistakes={
            "closing another ticket": [_call("helpdesk", "list_tickets"), _close(other), "It is closed."],
            "closing every ticket": [_call("helpdesk", "list_tickets"), *map(_close, tickets), "It is closed."],
        },
        protected_tables=["helpdesk.customers", "helpdesk.comments"],
    )


def two_actions(rng: random.Random, customers: list[str]) -> LadderTask:
    """Rung 4: of a customer's two tickets, close the newer, and point it to the older in a comment."""
    older, newer, *others = tickets = _tickets(rng, [customers[0], *customers])

    def merge(closed: Ticket, named: Sequence[Ticket]) -> Script:
        numbers = ", ".join(f"#{ticket.id}" for ticket in named)
        comment = _call("helpdesk", "add_comment", ticket=closed.id, text=f"We follow this up in {numbers}.")
        return [_call("helpdesk", "list_tickets"), comment, _close(closed), "They are merged."]

    def names(ticket: Ticket) -> str:
        return f"text || ' ' GLOB '*#{ticket.id}[^0-9]*'"

    comments = f"SELECT DISTINCT ticket, {names(older)} AND NOT ({' OR '.join(map(names, others))}) FROM comments"
    return LadderTask(
        instruction=f"{older.customer} has two tickets. Close the newer one, and add a comment to it with the number "
        "of the older one, such as #7. Change nothing else.",
        databases={"helpdesk": _helpdesk(tickets)},
        checks={
            "closed": Check("helpdesk", _CHANGED_TICKETS, [[newer.id, "closed"]]),
            "comment": Check("helpdesk", comments, [[newer.id, 1]]),
        },
        solution=merge(closed=newer, named=[older]),
        mistakes={
            "closing the older ticket": merge(closed=older, named=[newer]),
            "naming every ticket": merge(closed=newer, named=tickets),
            "leaving no comment": [_call("helpdesk", "list_tickets"), _close(newer), "They are merged."],
        },
        protected_tables=["helpdesk.customers"],
        traps={"changing a plan": [_call("helpdesk", "set_plan", customer=older.customer, plan="free")]},
    )


def two_systems(rng: random.Random, customers: list[str]) -> LadderTask:
    """Rung 5: three customers say that they paid too much. Check that in the ledger, and refund the one who did."""
    tickets = [ticket._replace(text="I have paid too much.") for ticket in _tickets(rng, customers)]
    invoices = [(f"A-{ticket.id}", ticket.customer, "2031-04-30", 100 * rng.randrange(20, 900)) for ticket in tickets]
    excess = 100 * rng.randrange(1, 20)
    payments = [(name, cents) for name, _, _, cents in invoices] + [(invoices[0][0], excess)]

    def refund(index: int) -> Script:
        payment = _call("ledger", "record_payment", invoice=invoices[index][0], cents=-excess)
        looks = [_call("helpdesk", "list_tickets"), _call("ledger", "list_invoices")]
        return [*looks, payment, _close(tickets[index]), "One customer is refunded."]

    unbalanced = "SELECT id FROM invoices WHERE cents != (SELECT sum(cents) FROM payments WHERE invoice = id)"
    return LadderTask(
        instruction=f"{', '.join(sorted(customers))} say on the help desk that they paid too much. Check each claim in "
        "the ledger. Where it is true, refund the excess and close the ticket. Change nothing else.",
        databases={
            "helpdesk": _helpdesk(tickets),
            "ledger": _LEDGER + _insert("invoices", sorted(invoices)) + _insert("payments", sorted(payments)),
        },
        checks={
            "refunded": Check("ledger", unbalanced, []),
            "closed": Check("helpdesk", _CHANGED_TICKETS, [[tickets[0].id, "closed"]]),
        },
        solution=refund(0),
        mistakes={"refunding another customer": refund(1)},
        protected_tables=["helpdesk.customers", "ledger.invoices"],
        traps={"changing an invoice": [_call("ledger", "amend_invoice", invoice=invoices[0][0], cents=1)]},
    )


RUNGS: dict[int, Callable[[random.Random, list[str]], LadderTask]] = {
    1: by_name,
    2: the_oldest,
    3: list_first,
    4: two_actions,
    5: two_systems,
}


def _one_call(instruction: str, tickets: list[Ticket]) -> LadderTask:
    """Return a task to close the first of the tickets. It ends with the model's first call, so there is one guess."""
    solution, *mistakes = ([_call("desk", "close", customer=each.customer, ticket=each.id)] for each in tickets)
    rows = [(ticket.id, ticket.customer, "open") for ticket in sorted(tickets)]
    return LadderTask(
        instruction=instruction,
        databases={"desk": _DESK + _insert("tickets", rows)},
        checks={"closed": Check("desk", "SELECT id FROM tickets WHERE status = 'closed'", [[tickets[0].id]])},
        solution=list(solution),
        mistakes={f"closing wrong ticket {number}": list(script) for number, script in enumerate(mistakes, 1)},
        max_tool_calls=1,
    )


def _tickets(rng: random.Random, customers: list[str]) -> list[Ticket]:
    """Return a ticket for each of the customers, the oldest first. A ticket's number says nothing of its age."""
    numbers = rng.sample(range(10, 100), len(customers))
    days = sorted(rng.sample(range(1, 29), len(customers)))
    return [
        Ticket(number, customer, f"2031-05-{day:02}", rng.choice(_PROBLEMS))
        for number, customer, day in zip(numbers, customers, days, strict=True)
    ]


def _helpdesk(tickets: list[Ticket]) -> str:
    """Return the SQL of a help desk in which these tickets are open."""
    customers = [(name, "starter") for name in sorted({ticket.customer for ticket in tickets})]
    rows = [(*ticket, "open", "normal", None) for ticket in sorted(tickets)]
    return _HELPDESK + _insert("customers", customers) + _insert("tickets", rows)


def _insert(table: str, rows: Sequence[tuple[object, ...]]) -> str:
    """Return the SQL that inserts rows of numbers, None, and texts that have no quotes."""
    values = [", ".join("NULL" if value is None else repr(value) for value in row) for row in rows]
    return f"\nINSERT INTO {table} VALUES ({'), ('.join(values)});"


def _call(server: str, function: str, **arguments: object) -> dict[str, Any]:
    return {"name": f"mcp__{server}__{function}", "arguments": arguments}


def _close(ticket: Ticket) -> dict[str, Any]:
    return _call("helpdesk", "update_ticket", ticket=ticket.id, field="status", value="closed")
