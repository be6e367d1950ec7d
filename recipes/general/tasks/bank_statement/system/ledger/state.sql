CREATE TABLE invoices (id TEXT PRIMARY KEY, customer TEXT, due TEXT, cents INTEGER);
CREATE TABLE payments (invoice TEXT, cents INTEGER);
INSERT INTO invoices VALUES
  ('A-101', 'Alder Foods', '2031-04-10', 120000),
  ('A-102', 'Birch Clinic', '2031-04-12', 45050),
  ('A-103', 'Cedar Freight', '2031-04-20', 80000);
INSERT INTO payments VALUES
  ('A-101', 120000);
