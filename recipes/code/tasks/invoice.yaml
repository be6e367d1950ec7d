problem: >-
  When a bill is split, the shares do not always add up to it: 100 cents among three gives 33 each. The first people should
  pay one cent more than the others where that is needed.
files:
  billing/__init__.py: ""
  billing/money.py: |
    def split(cents, people):
        return [round(cents / people)] * people

    def show(cents):
        return f"{cents // 100}.{cents % 100:02}"
  billing/invoice.py: |
    from billing.money import show, split

    def lines(cents, names):
        return [f"{name}: {show(share)}" for name, share in zip(names, split(cents, len(names)))]
  tests/test_invoice.py: |
    from billing.invoice import lines

    def test_even():
        assert lines(210, ["Al", "Bo"]) == ["Al: 1.05", "Bo: 1.05"]
hidden: |
  from billing.invoice import lines
  from billing.money import split

  def test_one_left_over():
      assert lines(100, "abc") == ["a: 0.34", "b: 0.33", "c: 0.33"]

  def test_several_left_over():
      assert split(1003, 5) == [201, 201, 201, 200, 200]
fix:
  - file: billing/money.py
    old: "[round(cents / people)] * people"
    new: "[cents // people + (index < cents % people) for index in range(people)]"
wrong:
  - file: billing/money.py
    old: "[round(cents / people)] * people"
    new: "[cents // people + cents % people] + [cents // people] * (people - 1)"
