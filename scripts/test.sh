#!/usr/bin/env bash
# Installs into .venv and runs the tests. Arguments are passed on to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh dev
exec .venv/bin/python -m pytest "$@"
