import sys

from verl_lite.cli.main import main

main(["train", *sys.argv[1:]])
