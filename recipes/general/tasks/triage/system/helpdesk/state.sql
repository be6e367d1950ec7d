CREATE TABLE customers (name TEXT PRIMARY KEY, plan TEXT);
CREATE TABLE tickets (id INTEGER PRIMARY KEY, customer TEXT, opened TEXT, text TEXT, status TEXT, priority TEXT, assignee TEXT);
CREATE TABLE comments (ticket INTEGER, text TEXT);
INSERT INTO customers VALUES
  ('Alder Foods', 'enterprise'),
  ('Birch Clinic', 'starter'),
  ('Cedar Freight', 'enterprise');
INSERT INTO tickets VALUES
  (1, 'Alder Foods', '2031-03-03', 'Nobody here can log in.', 'open', 'normal', NULL),
  (2, 'Birch Clinic', '2031-03-03', 'The whole site is down for us.', 'open', 'normal', NULL),
  (3, 'Cedar Freight', '2031-03-04', 'Please add a dark theme.', 'open', 'normal', NULL),
  (4, 'Cedar Freight', '2031-02-11', 'Every page gives an error.', 'closed', 'normal', NULL);
