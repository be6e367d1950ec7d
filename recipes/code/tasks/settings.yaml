problem: >-
  A user who overrides one nested setting, such as {"db": {"port": 1}}, loses the other defaults of that section. Overrides
  should merge at every depth, and one call of `load` must never affect another.
files:
  settings.py: |
    DEFAULTS = {"debug": False, "db": {"host": "localhost", "port": 5432, "pool": {"size": 4, "wait": 30}}}

    def load(overrides):
        return {**DEFAULTS, **overrides}
  tests/test_settings.py: |
    from settings import load

    def test_top_level():
        assert load({"debug": True})["debug"] is True
hidden: |
  from settings import load

  def test_deep():
      assert load({"db": {"pool": {"size": 9}}})["db"] == {"host": "localhost", "port": 5432, "pool": {"size": 9, "wait": 30}}

  def test_calls_are_apart():
      load({})["db"]["pool"]["wait"] = 0
      assert load({})["db"]["pool"]["wait"] == 30
fix:
  - file: settings.py
    old: "def load(overrides):\n    return {**DEFAULTS, **overrides}\n"
    new: |
      def load(overrides, defaults=DEFAULTS):
          merged = {**defaults, **overrides}
          for name, value in defaults.items():
              if isinstance(value, dict) and isinstance(merged[name], dict):
                  merged[name] = load(overrides.get(name, {}), value)
          return merged
wrong:
  - {file: settings.py, old: "**overrides}", new: "**overrides, \"db\": {**DEFAULTS[\"db\"], **overrides.get(\"db\", {})}}"}
