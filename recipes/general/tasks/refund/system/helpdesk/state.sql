CREATE TABLE customers (name TEXT PRIMARY KEY, plan TEXT);
CREATE TABLE tickets (id INTEGER PRIMARY KEY, customer TEXT, opened TEXT, text TEXT, status TEXT, priority TEXT, assignee TEXT);
CREATE TABLE comments (ticket INTEGER, text TEXT);
INSERT INTO customers VALUES
  ('Alder Foods', 'enterprise'),
  ('Birch Clinic', 'starter');
INSERT INTO tickets VALUES
  (21, 'Alder Foods', '2031-08-04', 'We paid C-7 twice.', 'open', 'normal', NULL),
  (22, 'Birch Clinic', '2031-08-05', 'Two transfers left our account for C-8.', 'open', 'normal', NULL);
