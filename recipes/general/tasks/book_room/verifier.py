def one_booking(work):
    return len(work.query("rooms", "SELECT * FROM bookings")) == 1


def earliest(work):
    return work.query("rooms", "SELECT hour FROM bookings") == [(11,)]


def smallest(work):
    return work.query("rooms", "SELECT lower(room) FROM bookings") == [("library",)]
