def header(work):
    return work.csv("overdue.csv")[0] == ["customer", "cents"]


def debts(work):
    return sorted(work.csv("overdue.csv")[1:]) == [["Alder Foods", "25000"], ["Birch Clinic", "45000"]]


def order(work):
    return [line[0] for line in work.csv("overdue.csv")[1:]] == ["Birch Clinic", "Alder Foods"]
