problem: >-
  `newest` picks 1.9 over 1.10. Versions should compare by number, and trailing zeros should not count, so that
  `is_same("2.0", "2.0.0")` holds.
files:
  versions.py: |
    def key(version):
        return version.split(".")

    def newest(versions):
        return max(versions, key=key)

    def is_same(left, right):
        return key(left) == key(right)
  tests/test_versions.py: |
    from versions import is_same, newest

    def test_simple():
        assert newest(["1.2", "2.1", "1.3"]) == "2.1" and not is_same("1.1", "1.10")
hidden: |
  from versions import is_same, newest

  def test_numbers():
      assert newest(["1.9", "1.10", "1.2.30"]) == "1.10"

  def test_trailing_zeros():
      assert is_same("2.0", "2.0.0") and is_same("0", "0.0") and not is_same("2.0.1", "2.1")
fix:
  - file: versions.py
    old: "    return version.split(\".\")\n"
    new: |2
          parts = [int(part) for part in version.split(".")]
          while parts and not parts[-1]:
              parts.pop()
          return parts
wrong:
  - {file: versions.py, old: 'version.split(".")', new: '[int(part) for part in version.split(".") if int(part)]'}
