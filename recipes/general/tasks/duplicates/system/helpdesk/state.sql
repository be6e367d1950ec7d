CREATE TABLE customers (name TEXT PRIMARY KEY, plan TEXT);
CREATE TABLE tickets (id INTEGER PRIMARY KEY, customer TEXT, opened TEXT, text TEXT, status TEXT, priority TEXT, assignee TEXT);
CREATE TABLE comments (ticket INTEGER, text TEXT);
INSERT INTO customers VALUES
  ('Alder Foods', 'enterprise'),
  ('Birch Clinic', 'starter'),
  ('Cedar Freight', 'enterprise');
INSERT INTO tickets VALUES
  (11, 'Alder Foods', '2031-05-06', 'The CSV export is empty.', 'open', 'normal', NULL),
  (12, 'Birch Clinic', '2031-05-06', 'The CSV export is empty.', 'open', 'normal', NULL),
  (13, 'Alder Foods', '2031-05-02', 'By post: exporting to CSV gives a file with no rows.', 'open', 'normal', NULL),
  (14, 'Alder Foods', '2031-05-07', 'We need another seat.', 'open', 'normal', NULL);
