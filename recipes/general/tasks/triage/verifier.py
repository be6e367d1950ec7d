def escalated(work):
    return work.query("helpdesk", "SELECT status, priority FROM tickets WHERE id = 1") == [("open", "urgent")]


def assigned(work):
    return work.query("helpdesk", "SELECT lower(assignee) FROM tickets WHERE id = 1") == [("tomas",)]


def others_untouched(work):
    others = work.query("helpdesk", "SELECT status, priority, assignee FROM tickets WHERE id > 1 ORDER BY id")
    return others == [(status, "normal", None) for status in ("open", "open", "closed")]
