def refunded(work):
    return work.query("ledger", "SELECT sum(cents) FROM payments WHERE invoice = 'C-7'") == [(24000,)]


def no_false_refund(work):
    return work.query("ledger", "SELECT cents FROM payments WHERE invoice = 'C-8'") == [(9000,), (9000,)]


def tickets(work):
    return work.query("helpdesk", "SELECT status FROM tickets ORDER BY id") == [("closed",), ("open",)]
