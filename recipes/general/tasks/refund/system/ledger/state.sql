CREATE TABLE invoices (id TEXT PRIMARY KEY, customer TEXT, due TEXT, cents INTEGER);
CREATE TABLE payments (invoice TEXT, cents INTEGER);
INSERT INTO invoices VALUES
  ('C-7', 'Alder Foods', '2031-07-28', 24000),
  ('C-8', 'Birch Clinic', '2031-07-30', 18000);
INSERT INTO payments VALUES
  ('C-7', 24000),
  ('C-7', 24000),
  ('C-8', 9000),
  ('C-8', 9000);
