problem: >-
  `merge` in calendar_tools.py loses time. For [(1, 10), (2, 3)] it returns [(1, 3)], and it also reorders the list that
  it is given. It should do neither.
files:
  calendar_tools.py: |
    def merge(intervals):
        """Joins the (start, end) pairs that overlap or touch."""
        intervals.sort()
        merged = []
        for start, end in intervals:
            if merged and start <= merged[-1][1]:
                merged[-1] = (merged[-1][0], end)
            else:
                merged.append((start, end))
        return merged
  tests/test_merge.py: |
    from calendar_tools import merge

    def test_touching():
        assert merge([(3, 4), (1, 3), (6, 7)]) == [(1, 4), (6, 7)]
hidden: |
  from calendar_tools import merge

  def test_nested():
      assert merge([(1, 10), (2, 3), (4, 5), (11, 12)]) == [(1, 10), (11, 12)]

  def test_argument_is_untouched():
      given = [(5, 6), (1, 2)]
      merge(given)
      assert given == [(5, 6), (1, 2)]
fix:
  - {file: calendar_tools.py, old: "intervals.sort()", new: "intervals = sorted(intervals)"}
  - {file: calendar_tools.py, old: "(merged[-1][0], end)", new: "(merged[-1][0], max(end, merged[-1][1]))"}
wrong:
  - {file: calendar_tools.py, old: "(merged[-1][0], end)", new: "(merged[-1][0], max(end, merged[-1][1]))"}
