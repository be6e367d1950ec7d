#!/usr/bin/env bash
# Installs into .venv and runs the tests. Arguments are passed on to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh dev
if ! command -v bwrap >/dev/null; then
  if [[ $EUID == 0 ]] && command -v apt-get >/dev/null; then
    { apt-get update -qq && apt-get install -qq -y bubblewrap; } >/dev/null
  else
    echo "bubblewrap is not installed, so the sandbox tests will skip." >&2
  fi
fi
exec .venv/bin/python -m pytest "$@"
