def answered(work):
    return work.query("helpdesk", "SELECT DISTINCT status FROM tickets JOIN comments ON ticket = id") == [("closed",)]
