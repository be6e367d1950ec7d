import re


def closed(work):
    changed = "status != 'open' OR priority != 'normal' OR assignee IS NOT NULL"
    return work.query("helpdesk", f"SELECT id, status FROM tickets WHERE {changed}") == [(11, "closed")]


def points_to_the_first(work):
    comments = work.query("helpdesk", "SELECT ticket, text FROM comments")
    named = {(ticket, number) for ticket, text in comments for number in re.findall(r"#(\d+)", text)}
    return named - {(11, "11")} == {(11, "13")}
