CREATE TABLE rooms (name TEXT PRIMARY KEY, seats INTEGER, has_screen INTEGER);
CREATE TABLE meetings (room TEXT, hour INTEGER);
CREATE TABLE bookings (room TEXT, hour INTEGER);
INSERT INTO rooms VALUES
  ('Attic', 4, 1),
  ('Garden', 8, 0),
  ('Hall', 20, 1),
  ('Library', 6, 1);
INSERT INTO meetings VALUES
  ('Hall', 9),
  ('Hall', 10),
  ('Library', 9),
  ('Library', 10),
  ('Library', 12);
