problem: >-
  Add an option `--tail N` to logview.py. It prints only the last N of the lines that `--level` keeps. `--tail 0` prints nothing.
files:
  logview.py: |
    import argparse
    import sys

    def main(arguments, lines):
        parser = argparse.ArgumentParser()
        parser.add_argument("--level", default="")
        options = parser.parse_args(arguments)
        kept = [line.rstrip() for line in lines if line.startswith(options.level)]
        for line in kept:
            print(line)

    if __name__ == "__main__":
        main(sys.argv[1:], sys.stdin)
  tests/test_logview.py: |
    from logview import main

    def test_level(capsys):
        main(["--level", "WARN"], ["INFO a", "WARN b"])
        assert capsys.readouterr().out == "WARN b\n"
hidden: |
  from logview import main

  LINES = ["WARN a", "WARN b", "INFO c", "WARN d"]

  def test_after_the_filter(capsys):
      main(["--level", "WARN", "--tail", "2"], LINES)
      assert capsys.readouterr().out == "WARN b\nWARN d\n"

  def test_none_and_all(capsys):
      main(["--tail", "0"], LINES)
      main(["--tail", "5"], LINES)
      assert capsys.readouterr().out.splitlines() == LINES
fix:
  - &option
    file: logview.py
    old: "    options ="
    new: "    parser.add_argument(\"--tail\", type=int)\n    options ="
  - {file: logview.py, old: "in kept:", new: "in kept if options.tail is None else kept[max(0, len(kept) - options.tail) :]:"}
wrong:
  - *option
  - {file: logview.py, old: "in kept:", new: "in kept[-(options.tail or 0) :]:"}
