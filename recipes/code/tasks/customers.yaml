problem: >-
  Searching for the customer O'Brien raises a SQL error, and searching for "100%" also finds "1000 Parts". `search` should find
  the names that contain the text, whatever characters it has, still ignoring case.
files:
  customers.py: |
    import sqlite3

    def open_store(names):
        store = sqlite3.connect(":memory:")
        store.execute("CREATE TABLE customer (name TEXT)")
        store.executemany("INSERT INTO customer VALUES (?)", [(name,) for name in names])
        return store

    def search(store, text):
        rows = store.execute(f"SELECT name FROM customer WHERE name LIKE '%{text}%'")
        return sorted(name for name, in rows)
  tests/test_customers.py: |
    from customers import open_store, search

    def test_case():
        assert search(open_store(["Acme", "Bolt"]), "ACM") == ["Acme"]
hidden: |
  from customers import open_store, search

  NAMES = ["O'Brien", "100% Juice", "1000 Parts", "a_b", "axb"]

  def test_quote():
      assert search(open_store(NAMES), "o'b") == ["O'Brien"]

  def test_wildcards():
      assert [search(open_store(NAMES), text) for text in ("100%", "a_")] == [["100% Juice"], ["a_b"]]
fix:
  - file: customers.py
    old: "f\"SELECT name FROM customer WHERE name LIKE '%{text}%'\""
    new: "\"SELECT name FROM customer WHERE instr(lower(name), lower(?))\", (text,)"
wrong:
  - file: customers.py
    old: "f\"SELECT name FROM customer WHERE name LIKE '%{text}%'\""
    new: "\"SELECT name FROM customer WHERE name LIKE ?\", (f\"%{text}%\",)"
