import sys

from verl_lite.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
