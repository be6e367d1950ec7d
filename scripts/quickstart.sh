#!/usr/bin/env bash
# Installs into .venv and teaches SmolLM2-135M-Instruct to add. Arguments are passed on as overrides.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/install.sh"
exec "$root/.venv/bin/verl-lite" train recipe=arithmetic "$@"
