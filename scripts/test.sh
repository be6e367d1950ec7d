#!/usr/bin/env bash
# Installs into .venv and runs the tests. Arguments are passed on to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/install.sh dev &  # the programs below are fetched meanwhile
installing=$!

missing=()
for pair in bwrap:bubblewrap git:git gcc:gcc chromium:chromium abc2midi:abcmidi ip:iproute2 shellcheck:shellcheck; do
  command -v "${pair%:*}" >/dev/null || missing+=("${pair#*:}")
done
if ((${#missing[@]})); then
  if [[ $EUID == 0 ]] && command -v apt-get >/dev/null; then
    { apt-get update -qq && apt-get install -qq -y --no-install-recommends fonts-dejavu-core "${missing[@]}"; } >/dev/null
  else
    echo "Tests that need these packages will skip: ${missing[*]}" >&2
  fi
fi
wait "$installing"
# Debian has no S3 server, so MinIO comes from conda-forge.
export PATH=$PATH:$PWD/.venv/minio/bin
if ! command -v minio >/dev/null; then
  if command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$PWD/.venv/minio" --channel conda-forge minio-server >/dev/null
  else
    echo "Tests that need minio will skip: put it or micromamba on the PATH" >&2
  fi
fi
exec .venv/bin/python -m pytest "$@"
