problem: >-
  The cache in cache.py should evict the entry that was used longest ago, and both reading and writing a key count as using
  it. It evicts entries that were just used.
files:
  cache.py: |
    from collections import OrderedDict

    class Cache:
        def __init__(self, size):
            self.size = size
            self.entries = OrderedDict()

        def get(self, key, default=None):
            return self.entries.get(key, default)

        def put(self, key, value):
            self.entries[key] = value
            if len(self.entries) > self.size:
                self.entries.popitem(last=False)
  tests/test_cache.py: |
    from cache import Cache

    def test_default():
        assert Cache(1).get("a", 0) == 0
hidden: |
  from cache import Cache

  def survivors(use):
      cache = Cache(2)
      cache.put("a", 1)
      cache.put("b", 2)
      use(cache)
      cache.put("c", 3)
      return [key for key in "abc" if cache.get(key)]

  def test_reading():
      assert survivors(lambda cache: cache.get("a")) == ["a", "c"]

  def test_writing():
      assert survivors(lambda cache: cache.put("a", 5)) == ["a", "c"]
fix:
  - &on_read
    file: cache.py
    old: "        return self.entries.get"
    new: "        if key in self.entries:\n            self.entries.move_to_end(key)\n        return self.entries.get"
  - {file: cache.py, old: "[key] = value\n", new: "[key] = value\n        self.entries.move_to_end(key)\n"}
wrong:
  - *on_read
