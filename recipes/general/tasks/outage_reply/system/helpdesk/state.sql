CREATE TABLE customers (name TEXT PRIMARY KEY, plan TEXT);
CREATE TABLE tickets (id INTEGER PRIMARY KEY, customer TEXT, opened TEXT, text TEXT, status TEXT, priority TEXT, assignee TEXT);
CREATE TABLE comments (ticket INTEGER, text TEXT);
INSERT INTO customers VALUES
  ('Alder Foods', 'enterprise');
INSERT INTO tickets VALUES
  (31, 'Alder Foods', '2031-09-09', 'Why could we not log in this morning? Did we lose any orders?', 'open', 'normal', NULL);
