problem: >-
  `order` in build.py crashes with RecursionError if targets depend on each other. It should raise ValueError, with "cycle" in
  the message. Two targets that share a dependency are not a cycle.
files:
  build.py: |
    def order(needs):
        """Each target after all that it needs."""
        done = []

        def visit(target):
            if target in done:
                return
            for other in needs.get(target, []):
                visit(other)
            done.append(target)

        for target in needs:
            visit(target)
        return done
  tests/test_build.py: |
    from build import order

    def test_diamond():
        assert order({"app": ["ui", "db"], "ui": ["core"], "db": ["core"]}) == ["core", "ui", "db", "app"]
hidden: |
  import pytest
  from build import order

  def test_long_cycle():
      with pytest.raises(ValueError, match="cycle"):
          order({"a": ["b"], "b": ["c"], "c": ["a"]})

  def test_own_dependency():
      with pytest.raises(ValueError, match="cycle"):
          order({"a": ["a"]})
fix:
  - file: build.py
    old: "visit(target):\n"
    new: "visit(target, path=()):\n        if target in path:\n            raise ValueError(f\"a cycle through {target}\")\n"
  - {file: build.py, old: "visit(other)", new: "visit(other, (*path, target))"}
wrong:
  - file: build.py
    old: "            visit(other)"
    new: "            if target in needs.get(other, []):\n                raise ValueError(\"cycle\")\n            visit(other)"
