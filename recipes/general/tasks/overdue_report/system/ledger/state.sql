CREATE TABLE invoices (id TEXT PRIMARY KEY, customer TEXT, due TEXT, cents INTEGER);
CREATE TABLE payments (invoice TEXT, cents INTEGER);
INSERT INTO invoices VALUES
  ('B-1', 'Alder Foods', '2031-05-30', 90000),
  ('B-2', 'Birch Clinic', '2031-06-10', 30000),
  ('B-3', 'Birch Clinic', '2031-06-25', 15000),
  ('B-4', 'Cedar Freight', '2031-07-01', 70000),
  ('B-5', 'Dune Hotels', '2031-06-01', 20000);
INSERT INTO payments VALUES
  ('B-1', 65000),
  ('B-5', 20000);
