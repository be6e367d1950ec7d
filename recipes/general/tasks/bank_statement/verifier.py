def paid(work, invoice):
    return work.query("ledger", "SELECT sum(cents) FROM payments WHERE invoice = ?", invoice)[0][0]


def nothing_twice(work):
    return paid(work, "A-101") == 120000


def without_reference(work):
    return paid(work, "A-102") == 45050


def part_payment(work):
    return paid(work, "A-103") == 50000
